"""The `matches` of a distillation round: intermediate-layer losses between student and teacher features."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stages.config.base import BaseConfig, PositiveFloat, PositiveInt, ensure_sequence

LayerIndices = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(ensure_sequence), Field(min_length=1)]

_ATTENTION_LOSS_NAMES = ("mse", "ce")
_QKV_LOSS_NAMES = ("relation", "mse", "cosine")
# The first loss of each feature is its default. `pkd` compares the direction of the first token's state, `fsp` the Gram
# matrices of successive matched layers, and `nst` is a maximum mean discrepancy. `relation` is MiniLM's loss.
LOSS_NAMES_BY_FEATURE = {
    "hidden": ("mse", "cosine", "pkd", "fsp", "nst"),
    "attention": _ATTENTION_LOSS_NAMES,
    "cross_attention": _ATTENTION_LOSS_NAMES,
    "query": _QKV_LOSS_NAMES,
    "key": _QKV_LOSS_NAMES,
    "value": _QKV_LOSS_NAMES,
    "qkv": _QKV_LOSS_NAMES,
}


class FeatureLossConfig(BaseConfig):
    """One intermediate-layer loss. Layers are counted from 1. For hidden states, layer 0 is the embeddings."""

    feature: Literal["hidden", "attention", "cross_attention", "query", "key", "value", "qkv"] = Field(
        description="The tensor to compare."
    )
    side: Literal["encoder", "decoder"] = Field(
        default="encoder", description="The stack that the layers belong to. For `cross_attention` it is `decoder`."
    )
    teacher: LayerIndices | None = Field(default=None, description="The teacher's layers, one for each in `student`.")
    student: LayerIndices | None = Field(default=None, description="The student's layers, one for each in `teacher`.")
    layers: Literal["first", "last", "uniform"] | None = Field(
        default=None, description="Which of the teacher's layers are paired with the student's. By default, `uniform`."
    )
    only: PositiveInt | None = Field(
        default=None, description="Keep this many layer pairs: the first ones with `layers: first`, else the last ones."
    )
    loss: Literal["mse", "cosine", "pkd", "fsp", "nst", "ce", "relation"] = Field(
        default="mse", description="The loss function. For `query`, `key`, `value` and `qkv` the default is `relation`."
    )
    pool: Literal["mean", "sum"] | None = Field(default=None, description="How attention is pooled over heads.")
    project: Literal["linear", "none"] | None = Field(
        default=None, description="Whether a learned projection maps the student's width to the teacher's."
    )
    weight: PositiveFloat = Field(default=1.0, description="The weight of this loss term.")

    @model_validator(mode="before")
    @classmethod
    def _apply_feature_defaults(cls, raw_config: Any) -> Any:
        if not isinstance(raw_config, dict):
            return raw_config
        feature = raw_config.get("feature")
        if not isinstance(feature, str) or feature not in LOSS_NAMES_BY_FEATURE:
            return raw_config
        side = "decoder" if feature == "cross_attention" else "encoder"
        defaults = {"loss": LOSS_NAMES_BY_FEATURE[feature][0], "side": side}
        return defaults | raw_config

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        loss_names = LOSS_NAMES_BY_FEATURE[self.feature]
        if self.loss not in loss_names:
            raise ValueError(f"the loss for {self.feature} is one of {', '.join(loss_names)}")
        teacher_layers = self.teacher or ()
        student_layers = self.student or ()
        has_layer_rule = bool(self.layers or self.only)
        if len(teacher_layers) != len(student_layers) or (teacher_layers and has_layer_rule):
            raise ValueError("list as many `teacher` layers as `student` layers, or else set `layers` and `only`")
        if self.feature != "hidden" and 0 in teacher_layers + student_layers:
            raise ValueError("layers count from 1. Only hidden states have a layer 0, the embeddings")
        if self.feature == "cross_attention" and self.side == "encoder":
            raise ValueError("cross-attention is the decoder's, so it requires `side: decoder`")
        if self.loss == "pkd" and self.side == "decoder":
            raise ValueError("`pkd` is for an encoder's first token, so it requires `side: encoder`")
        if self.pool and not self.is_attention_feature:
            raise ValueError("`pool` is for attention features")
        if self.project == "linear" and not self.compares_channels:
            raise ValueError("`project` is for losses that compare channels")
        return self

    @property
    def is_attention_feature(self) -> bool:
        """True for self-attention and cross-attention maps."""
        return "attention" in self.feature

    @property
    def compares_channels(self) -> bool:
        """True if the loss requires the student's and the teacher's features to have the same width."""
        return not self.is_attention_feature and self.loss not in ("nst", "relation")

    def _select_teacher_layers(self, student_depth: int, teacher_depth: int) -> Sequence[int]:
        """Return the teacher layer for each student layer: from `teacher` if set, or else by the `layers` rule."""
        if self.teacher:
            return self.teacher
        student_layers = range(1, student_depth + 1)
        if self.layers == "first":
            return student_layers
        if self.layers == "last":
            return range(teacher_depth - student_depth + 1, teacher_depth + 1)
        return [math.ceil(layer * teacher_depth / student_depth) for layer in student_layers]

    def get_layer_pairs(self, student_depth: int, teacher_depth: int) -> list[tuple[int, int]]:
        """Return the `(student_layer, teacher_layer)` pairs for stacks of these depths.

        Raises:
            ValueError: If a selected layer does not exist, or the loss needs more pairs.
        """
        student_layers = self.student or range(1, student_depth + 1)
        teacher_layers = self._select_teacher_layers(student_depth, teacher_depth)
        pairs = list(zip(student_layers, teacher_layers, strict=True))
        if self.only:
            if self.only > student_depth:
                raise ValueError(f"`only` is {self.only}, and a student's {self.side} has {student_depth} layers")
            pairs = pairs[: self.only] if self.layers == "first" else pairs[-self.only :]
        min_teacher_layer = 0 if self.teacher else 1  # The embeddings are matched only on request.
        for student_layer, teacher_layer in pairs:
            if student_layer > student_depth or not min_teacher_layer <= teacher_layer <= teacher_depth:
                raise ValueError(
                    f"it pairs layers {student_layer} and {teacher_layer}, and the {self.side}s of a student and its "
                    f"teacher have {student_depth} and {teacher_depth}"
                )
        if self.loss == "fsp" and len(pairs) < 2:
            raise ValueError("`fsp` compares the flow between two layers, and this match names one")
        return pairs
