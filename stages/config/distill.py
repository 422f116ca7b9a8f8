"""The entries of the `distill` section of a params file."""

import math
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stages.config.base import (
    BaseConfig,
    Effort,
    HiddenSizes,
    LayerCounts,
    ModelShape,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringTuple,
    is_import_path,
)
from stages.config.matches import FeatureLossConfig
from stages.config.training import DropoutProbability, TrainingConfig

MAX_SUBNETS = 256


class LossWeightsConfig(BaseConfig):
    """The weight of each loss term. A weight of 0 disables the term."""

    relation: NonNegativeFloat | None = Field(
        default=None,
        description="Weight of MiniLM's self-attention relation loss. By default, 1 for `minilm` or without a task, "
        "and otherwise 0.",
    )
    logits: NonNegativeFloat = Field(default=1.0, description="Weight of the loss against the teacher's logits.")
    labels: NonNegativeFloat = Field(default=0.1, description="Weight of the loss against the labels.")
    hidden: NonNegativeFloat | None = Field(
        default=None,
        description="Weight of the loss against the teacher's last hidden states, relative to the initial logit loss. "
        "With an encoder's transfer set, the default is 20 for `optimizer: soap` and otherwise 2.",
    )
    margin: NonNegativeFloat | None = Field(
        default=None,
        description="For `reranking`: weight of the squared error of the score differences between a query's "
        "candidates. By default, 0.",
    )
    listwise: NonNegativeFloat | None = Field(
        default=None,
        description="For `reranking`: weight of the KL divergence of the softmax over a query's candidates. By "
        "default, 0.",
    )
    own: dict[str, NonNegativeFloat] | None = Field(
        default=None,
        description="Weights of plugin losses, by `module:function`. Such keys may also be written directly in "
        "`losses`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _collect_plugin_losses(cls, raw_config: Any) -> Any:
        """Move the keys that are import paths into `own`."""
        if not isinstance(raw_config, dict):
            return raw_config
        plugin_weights = {name: weight for name, weight in raw_config.items() if is_import_path(name)}
        if not plugin_weights:
            return raw_config
        builtin_weights = {name: weight for name, weight in raw_config.items() if name not in plugin_weights}
        return builtin_weights | {"own": (raw_config.get("own") or {}) | plugin_weights}

    @property
    def compares_candidates(self) -> bool:
        """Whether a loss needs the candidates of one query in the same batch."""
        return bool(self.margin or self.listwise)

    @property
    def active_weights(self) -> dict[str, float]:
        """The non-zero weights, by name or import path."""
        weights = self.model_dump(exclude={"own"})
        weights.update(self.own or {})
        return {name: weight for name, weight in weights.items() if weight}


class TemperatureScheduleConfig(BaseConfig):
    """A temperature for each example, centred on the round's `temperature` (Wen et al. 2019, arXiv 1911.07471)."""

    kind: Literal["constant", "flsw", "cwsm"] = Field(
        description="How examples are weighted: equally, `flsw` in the style of focal loss, `cwsm` by low confidence."
    )
    beta: float = Field(default=1.0, description="Scale of an example's deviation from the round's temperature.")
    gamma: PositiveFloat = Field(default=1.0, description="Exponent of the `flsw` weights.")


class DistillationConfig(TrainingConfig):
    """One round of distillation. `pipeline.planning.rounds` derives the student's sizes if they are not set."""

    method: Literal["minilm", "ofa", "kd", "finetune"] = Field(
        description="`minilm` distils self-attention relations, `ofa` trains a once-for-all supernet, `kd` distils "
        "logits, and `finetune` trains on labels only."
    )
    layers: LayerCounts | None = Field(default=None, description="Number of encoder layers. A list for a supernet.")
    decoder_layers: LayerCounts | None = Field(
        default=None, description="Number of decoder layers. A list for a supernet."
    )
    hidden: HiddenSizes | None = Field(
        default=None, description="Hidden size, a multiple of the teacher's head size. A list for a supernet."
    )
    student: str | None = Field(
        default=None,
        description="A shape such as `4x256`, `3+1x256` or `bert-mini`, an earlier round such as `distill-1`, or a "
        "model with the teacher's vocabulary.",
    )
    learn_from: Literal["previous", "teacher"] | None = Field(
        default=None,
        description="Distil from the previous round's student or from the original teacher. By default, `previous`, "
        "unless `student` names an earlier round.",
    )
    subnets: Literal["all", "sandwich"] = Field(
        default="all",
        description="Widths trained in each step. `sandwich` is the widest, the narrowest and one between.",
    )
    init: str = Field(
        default="fitted",
        description="Initialization: `fitted` (least squares), `sliced` (weight slicing), `random`, or a model with "
        "the teacher's vocabulary to slice weights from.",
    )
    relation_heads: PositiveInt | None = Field(
        default=None,
        description="Number of heads in the relation loss. It must divide the teacher's width, and a `minilm` "
        "student's. By default, derived from the teacher's width, and at most 32.",
    )
    relation_layer: PositiveInt | None = Field(
        default=None,
        description="The teacher's layer in the relation loss, counted from 1. By default, the last. An upper-middle "
        "layer suits large teachers.",
    )
    losses: LossWeightsConfig = Field(default=LossWeightsConfig(), description="The weight of each loss term.")
    temperature: PositiveFloat = Field(
        default=3.0, description="Softmax temperature of the logit loss. For an encoder-decoder the default is 1."
    )
    logit_loss: Literal["kl", "ce", "mse"] | None = Field(
        default=None, description="The logit loss: KL divergence (the default), cross-entropy or mean squared error."
    )
    temperature_schedule: TemperatureScheduleConfig | None = Field(
        default=None, description="Use a separate temperature for each example."
    )
    weight_schedules: dict[Literal["logits", "labels"], Literal["constant", "rising", "falling"]] | None = Field(
        default=None,
        description="Schedules for the weights of the `logits` and `labels` losses: `constant`, `rising` from 0 or "
        "`falling` to 0.",
    )
    probability_shift: bool | None = Field(
        default=None, description="Where the teacher is wrong, swap its largest logit with the label's."
    )
    vocabulary: tuple[Annotated[int, Field(ge=0)], PositiveInt] | None = Field(
        default=None, description="Restrict the logit loss to the indices in [first, end)."
    )
    answers: StringTuple | None = Field(
        default=None, description="Restrict the logit loss to these classes, or to the tokens of these answers."
    )
    matches: tuple[FeatureLossConfig, ...] | None = Field(
        default=None,
        description="Intermediate-layer losses. An encoder-decoder with a transfer set matches its last decoder "
        "state by default.",
    )
    image_encoder: str | None = Field(
        default=None,
        description="A pretrained image encoder for the student, whose projection is fitted to the teacher's features "
        "by least squares. By default, the teacher's.",
    )
    image_layers: PositiveInt | None = Field(
        default=None, description="Number of leading image encoder layers (ResNet stages) to keep. By default, all."
    )
    train_images: bool | None = Field(
        default=None, description="Also train the image encoder, which is otherwise frozen."
    )
    generations: bool | None = Field(
        default=None,
        description="Also train on sequences that the teacher generates. By default, true with a `corpus` or without "
        "targets.",
    )
    effort: Effort | None = Field(
        default=None, description="This round's training budget, instead of a duration. By default, the project's."
    )
    transfer_set: bool | None = Field(
        default=None,
        description="Also train on synthetic rows that the teacher labels. By default, true for a round without a "
        "duration, or with a `general_corpus`. For `text2text` the default is false.",
    )
    augment: Annotated[float, Field(ge=0, lt=1)] | None = Field(
        default=None,
        description="Data augmentation: the fraction of steps that train on augmented examples, in addition to "
        "`epochs`. The default depends on the recipe.",
    )
    cache_gb: NonNegativeFloat = Field(
        default=4.0,
        description="Disk space in gigabytes for the teacher's outputs, which are cached if they fit and the data is "
        "read more than once.",
    )
    dropout: DropoutProbability = Field(
        default=0.0, description="Dropout probability for hidden states. For `finetune` the default is 0.1."
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_finetune_defaults(cls, raw_config: Any) -> Any:
        if not isinstance(raw_config, dict) or raw_config.get("method") != "finetune":
            return raw_config
        defaults = {"losses": {"relation": 0, "logits": 0, "labels": 1}, "augment": 0, "dropout": 0.1}
        return defaults | raw_config

    @model_validator(mode="after")
    def _check_subnet_count(self) -> Self:
        grid_axes = [sizes for sizes in (self.layers, self.decoder_layers, self.hidden) if sizes]
        subnet_count = math.prod(len(sizes) for sizes in grid_axes)
        if self.method in ("minilm", "kd") and subnet_count > 1:
            raise ValueError(f"`{self.method}` trains one student: set one `layers` and one `hidden`, or use `ofa`")
        if subnet_count > MAX_SUBNETS:
            raise ValueError(
                f"the grid has {subnet_count:,} subnets, and the maximum is {MAX_SUBNETS}: use fewer sizes"
            )
        return self

    @model_validator(mode="after")
    def _check_effort(self) -> Self:
        if self.effort and self.has_duration:
            raise ValueError("set `effort`, or one of `epochs`, `steps` and `minutes`, and not both")
        return self

    @model_validator(mode="after")
    def _check_vocabulary_range(self) -> Self:
        if self.vocabulary:
            first_index, end_index = self.vocabulary
            if self.answers or first_index >= end_index:
                raise ValueError("`vocabulary` is [first, end), and cannot be combined with `answers`")
        return self

    @property
    def shapes(self) -> list[ModelShape]:
        """Every combination of `layers`, `hidden` and `decoder_layers`, largest first."""
        grid = product(self.layers or (), self.hidden or (), self.decoder_layers or (0,))
        return sorted({ModelShape(*sizes) for sizes in grid}, reverse=True)

    @property
    def requires_softmax(self) -> bool:
        """True if a setting assumes that the logits are a softmax distribution over classes."""
        return any((self.logit_loss, self.temperature_schedule, self.probability_shift, self.vocabulary, self.answers))
