"""The objective of a distillation round: relation, intermediate-layer, logit and label losses."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from stages.config import DistillationConfig, ModelShape
from stages.data.loader import BatchLoader
from stages.data.sequences import Array, PackedSequences
from stages.distributed.context import DistributedContext
from stages.evaluation.inference import compute_row_outputs, compute_task_scores
from stages.evaluation.inference_batches import compute_with_oom_retry, split_into_batches
from stages.models.architectures.bert import ElasticEncoder
from stages.models.base import Model, ModelOutputs
from stages.models.batch import Batch, StaticShape
from stages.models.features import LayerFeatures
from stages.models.layers.elastic import ElasticLinear
from stages.objectives.calibration import calibrate_background_bias
from stages.objectives.logit_terms import LogitTerms, has_logit_terms
from stages.objectives.losses.feature_matching import FeatureLosses, create_seq2seq_relation_losses
from stages.objectives.losses.last_state import LastStateLoss
from stages.objectives.losses.relation import compute_relation_loss
from stages.objectives.subnet_sampling import sample_sandwich_shapes
from stages.objectives.supervised import LabelLoss, find_task_graph_obstacle
from stages.objectives.teacher import FrozenTeacher
from stages.tasks.evaluation_set import AGREEMENT_METRIC, EvaluationSet
from stages.training.objective import Objective
from stages.training.recipes import has_generated_transfer_set
from stages.training.state import StepContext

CACHE_EPOCH_THRESHOLD = 1.0  # The teacher's outputs are cached only for runs of more epochs than this.
SOLVED_SCORE_TOLERANCE = 0.01  # A task is solved when every subnet is within this fraction of the teacher's dev score.
DEV_SCORE_VARIANCE = 0.05  # The variance of the difference between two similar models' scores on one example.


def _uses_score_tolerance(settings: DistillationConfig) -> bool:
    """Return whether checkpoint selection prefers later weights within the standard error of the best dev score."""
    if has_generated_transfer_set(settings):
        return bool(settings.augment)
    return bool(settings.transfer_set and settings.effort)


class DistillationObjective(Objective):
    """Trains a student, or all subnets of a supernet, against a frozen teacher. Each loss is the mean over subnets.

    Args:
        student: The model to train.
        teacher: The model to imitate. It is frozen in place.
        settings: The round's settings, with their defaults applied.
        loader: The training batches, whose dataset the teacher cache covers.
        dev_set: The task's dev set. Without a task it is held-out text, which is scored by the relation loss.
        distributed: The process group.
        cache_directory: Where the teacher's outputs are cached.
        initializer: Called with this objective by `initialize_weights`, to set its initial weights.

    Attributes:
        kind: The task's kind, or None without a task.
        matches: The intermediate-layer losses, from the setting of the same name.
        projections: By subnet, a linear map from its last hidden state to the teacher's queries, keys and values.
        relation_layer: The teacher layer of the relation loss, counted from 1, or None without that loss.
        label_loss: The loss on the labels, or None without the term `labels`.
        logit_terms: The losses on the teacher's logits, or None if the round has none.
        last_state_loss: The loss on the teacher's last hidden states, or None without the term `hidden`.
        compares_logits: Whether any loss uses the teacher's logits.
    """

    def __init__(
        self,
        student: Model,
        teacher: Model,
        settings: DistillationConfig,
        loader: BatchLoader,
        dev_set: EvaluationSet | PackedSequences,
        distributed: DistributedContext,
        cache_directory: Path,
        initializer: Callable[["DistillationObjective"], None],
    ) -> None:
        super().__init__(distributed, distributed.resolve_dtype(settings.precision))
        # Submodules are registered in this order: `student`, `matches`, `projections`. The order determines the random
        # initialization and the parameter indices in checkpoints.
        self.student = student
        student.activation_checkpointing = distributed.parallelism.activation_checkpointing
        self.settings = settings
        self.loader = loader
        self.dev_set = dev_set
        self.cache_directory = cache_directory
        self._initializer = initializer
        self.kind = dev_set.kind if isinstance(dev_set, EvaluationSet) else None

        self._create_losses(teacher)
        compares_states = "hidden" in self.loss_weights
        self.teacher = FrozenTeacher(
            teacher, distributed, self.dtype, self.compares_logits, self.relation_layer, compares_states
        )
        self._create_projections(teacher)
        self.last_state_loss: LastStateLoss | None = None
        if compares_states:
            self.last_state_loss = LastStateLoss(student.shapes, teacher.config.hidden_size)

        if _uses_score_tolerance(settings):
            # A transfer set is too large to overfit, so a drop within the standard error of the dev score is noise.
            self.score_tolerance = math.sqrt(DEV_SCORE_VARIANCE / len(dev_set))
        self.higher_is_better = self.kind is not None  # Without a task, the dev score is the relation loss.
        self.evaluate_before_training = settings.init != "random" and student.config.decoder is None
        self._has_attempted_cache = False

    def _create_losses(self, teacher: Model) -> None:
        """Set `loss_weights`, and create what computes each of its terms."""
        settings = self.settings
        self.loss_weights = settings.losses.active_weights

        feature_configs = {f"match {index}": config for index, config in enumerate(settings.matches or (), 1)}
        if self.student.config.decoder is not None:
            relation_weight = self.loss_weights.pop("relation", 0)
            if relation_weight:
                feature_configs |= create_seq2seq_relation_losses(relation_weight)
        # `fitted` projects the teacher's states to a PCA basis, and the basis of a warm start's model is unknown.
        is_basis_rotated = settings.init not in ("sliced", "random")
        self.matches = FeatureLosses(
            feature_configs, self.student, teacher, settings.relation_heads or 1, is_basis_rotated
        )

        if not self.kind:  # The dev score is the relation loss, so that term is always present.
            self.loss_weights = {"relation": self.loss_weights.get("relation", 1.0)}
        self.relation_layer: int | None = None
        if "relation" in self.loss_weights:
            self.relation_layer = settings.relation_layer or teacher.config.num_layers
        self.loss_weights |= {name: config.weight for name, config in feature_configs.items()}

        self.label_loss: LabelLoss | None = None
        if self.kind and "labels" in self.loss_weights:
            self.label_loss = LabelLoss(self.kind)
            self.loss_weights |= dict.fromkeys(self.label_loss.subtask_terms, 0.0)  # These are only logged.

        self.logit_terms: LogitTerms | None = None
        if isinstance(self.dev_set, EvaluationSet) and has_logit_terms(self.loss_weights):
            class_count = self.student.config.output_size
            device = self.distributed.device
            self.logit_terms = LogitTerms(settings, self.loss_weights, self.dev_set, class_count, device)
            self.needs_batch_statistics = self.logit_terms.needs_batch_statistics
        self.compares_logits = self.logit_terms is not None

    def _create_projections(self, teacher: Model) -> None:
        """Create the training-only projections from each subnet's last hidden state to the teacher's QKV.

        `method: minilm` has none, and compares the queries, keys and values of the student's last layer instead. That
        layer's output projection and feed-forward block then get no gradient from the relation loss.
        """
        self.projections: dict[str, ElasticLinear] = nn.ModuleDict()  # type: ignore[assignment]
        if self.settings.method == "minilm" or not self.relation_layer:
            return
        query_size = teacher.config.get_feature_size("query")
        for shape in self.student.shapes:
            self.projections[str(shape)] = ElasticLinear(shape.hidden_size, query_size, parts=3)

    @property
    @override
    def models(self) -> list[Model]:
        return [self.student, self.teacher.model]

    @override
    def initialize_weights(self) -> None:
        self._initializer(self)

    @torch.no_grad()
    def initialize_last_state_loss(self, batches: Sequence[Batch]) -> None:
        """Fit `last_state_loss` to the initialized student on `batches`, and scale it to the logit loss."""
        assert self.last_state_loss and self.logit_terms
        shapes = self.student.shapes
        student_states: dict[ModelShape, list[Tensor]] = {shape: [] for shape in shapes}
        teacher_states = []
        logit_losses = []
        for batch in batches:
            teacher_outputs = self.teacher.get_outputs(batch)
            teacher_states.append(batch.remove_padding(teacher_outputs["states"]))
            outputs = self.student(batch, states=True)
            for shape in shapes:
                student_states[shape].append(batch.remove_padding(outputs.states[shape]))
            student_logits = [outputs.logits[shape] for shape in shapes]
            logit_losses.append(self.logit_terms.compute_item_losses(student_logits, teacher_outputs["logits"], batch))
        states_by_shape = {shape: torch.cat(states) for shape, states in student_states.items()}
        mean_logit_loss = torch.cat(logit_losses).mean().item()
        self.last_state_loss.initialize(states_by_shape, torch.cat(teacher_states), mean_logit_loss)

    @cached_property
    def _teacher_dev_predictions(self) -> list[Any]:
        """The teacher's predictions on the task's dev set. The first access is a collective."""
        assert isinstance(self.dev_set, EvaluationSet)
        (outputs,) = compute_row_outputs(self.teacher.model, self.dev_set, self.distributed, self.dtype)
        return self.dev_set.decode_predictions(outputs)

    @override
    def is_solved(self, dev_scores: dict[str, float]) -> bool:
        if not isinstance(self.dev_set, EvaluationSet):
            return False
        teacher_score = self.dev_set.compute_primary_score(self._teacher_dev_predictions)
        return min(dev_scores.values()) >= teacher_score - SOLVED_SCORE_TOLERANCE * abs(teacher_score)

    def finalize_weights(self, dev_scores: dict[str, float]) -> dict[str, float]:
        """Calibrate the background class, if the task has one and the student learned from the teacher's logits."""
        if not isinstance(self.dev_set, EvaluationSet) or not isinstance(self.student, ElasticEncoder):
            return dev_scores
        if self.dev_set.kind.background_label_id is None or not self.compares_logits:
            return dev_scores
        return calibrate_background_bias(
            self.student, self._teacher_dev_predictions, self.dev_set, self.distributed, self.dtype
        )

    def prepare_teacher_cache(self, total_steps: int) -> bool:
        """Precompute teacher outputs if `total_steps` exceeds one epoch and they fit in `cache_gb`.

        Returns:
            True if this call enabled the cache, so that the step time must be measured again.
        """
        if self._has_attempted_cache or not self._can_cache_teacher():
            return False
        if total_steps <= CACHE_EPOCH_THRESHOLD * self.loader.steps_per_epoch + 1:
            return False
        self._has_attempted_cache = True
        return self.teacher.cache_outputs(self.loader.dataset, self.cache_directory, self.settings.cache_gb * 1e9)

    def _can_cache_teacher(self) -> bool:
        # The features of several layers, and logits over a vocabulary, take longer to read than to compute.
        if self.matches.configs:
            return False
        head = self.student.config.head
        if head and head.type in ("vocabulary", "text"):
            return False
        return bool(self.relation_layer or self.compares_logits)

    @override
    def prepare_batch(self, rows: PackedSequences) -> Batch:
        batch = self.student.build_batch(rows, self.distributed.device, self.dtype)
        return self.teacher.attach_cached_outputs(batch, rows)

    @override
    def find_graph_obstacle(self) -> str | None:
        if self.matches.configs:
            return "`matches`"
        if self.logit_terms:
            obstacle = self.logit_terms.find_graph_obstacle()
            if obstacle:
                return obstacle
        if self.kind:
            return find_task_graph_obstacle(self.kind)
        return None

    @override
    def prepare_static_batch(self, rows: PackedSequences, shape: StaticShape) -> Batch:
        batch = super().prepare_static_batch(rows, shape)
        return self.teacher.attach_cached_outputs(batch, rows)

    @override
    def get_step_variant(self, context: StepContext) -> Hashable:
        return tuple(self._select_shapes(context))

    @override
    def compute_teacher_outputs(self, batch: Batch) -> dict[str, Tensor]:
        return self.teacher.compute_outputs(batch)

    @override
    def attach_teacher_outputs(self, batch: Batch, run_teacher: Callable[[Batch], dict[str, Tensor]]) -> Batch:
        if not (self.relation_layer or self.compares_logits):
            return batch
        return replace(batch, teacher_outputs=self.teacher.get_outputs(batch, run_teacher))

    def get_loss_weights(self, step: int, total_steps: int) -> dict[str, float]:
        """Return `loss_weights`, each scaled by its entry in the `weight_schedules` setting."""
        progress = min(1, step / max(1, total_steps))
        factors = {"constant": 1, "rising": progress, "falling": 1 - progress}
        schedules: dict[Any, str] = dict(self.settings.weight_schedules or {})
        return {name: weight * factors[schedules.get(name, "constant")] for name, weight in self.loss_weights.items()}

    @override
    def count_loss_items(self, rows: PackedSequences) -> dict[str, int]:
        item_counts: dict[str, int] = {}
        if self.logit_terms:
            item_counts |= self.logit_terms.count_loss_items(rows)
        if self.label_loss:
            item_counts |= self.label_loss.count_loss_items(rows)
        item_counts["relation"] = len(rows.tokens)
        if self.last_state_loss:
            item_counts["hidden"] = len(rows.tokens)
        if self.matches.configs:
            item_counts |= self.matches.count_loss_items(rows)
        return item_counts

    @override
    def forward(self, batch: Batch, context: StepContext) -> dict[str, Tensor]:
        shapes = self._select_shapes(context)
        teacher_outputs: dict[str, Tensor] = {}
        teacher_features: dict[str, LayerFeatures] = {}
        if self.matches.configs:
            teacher_outputs, teacher_features = self.teacher.compute_outputs_and_features(batch)
        elif self.relation_layer or self.compares_logits:
            teacher_outputs = self.teacher.get_outputs(batch)

        student_outputs, student_qkv = self._run_student(batch, shapes)
        student_logits = []
        if self.kind:
            student_logits = [student_outputs.logits[shape] for shape in shapes]

        loss_sums = self.matches(student_outputs.features, teacher_features)
        if student_qkv:
            loss_sums["relation"] = self._compute_relation_loss(teacher_outputs["qkv"], student_qkv, batch)
        if self.last_state_loss:
            loss_sums["hidden"] = self.last_state_loss(student_outputs.states, teacher_outputs["states"], batch)
        if self.logit_terms:
            loss_sums |= self.logit_terms(student_logits, teacher_outputs["logits"], batch, context.batch_statistics)
        if self.label_loss:
            loss_sums |= self.label_loss(student_logits, batch)
        return {name: loss_sum / len(shapes) for name, loss_sum in loss_sums.items()}

    @override
    def compute_batch_statistics(self, batch: Batch, context: StepContext) -> Tensor:
        assert self.logit_terms
        shapes = self._select_shapes(context)
        logits_by_shape = self.student(batch, shapes).logits
        student_logits = [logits_by_shape[shape] for shape in shapes]
        teacher_logits = self.teacher.get_outputs(batch)["logits"]
        return self.logit_terms.compute_batch_statistics(student_logits, teacher_logits, batch)

    def _select_shapes(self, context: StepContext) -> Sequence[ModelShape]:
        if self.settings.subnets == "sandwich":
            return sample_sandwich_shapes(self.student.shapes, self.loader.seed, context.step)
        return self.student.shapes

    def _run_student(self, batch: Batch, shapes: Sequence[ModelShape]) -> tuple[ModelOutputs, list[Tensor]]:
        """Return the student's outputs and, for the relation loss, each subnet's QKV of [positions, 3 x width]."""
        qkv_layer = None
        if self.relation_layer and not self.projections:  # `method: minilm` uses the last layer's own Q, K and V.
            qkv_layer = self.student.config.num_layers
        outputs = self.student(
            batch,
            shapes,
            qkv_layer=qkv_layer,
            logits=bool(self.kind),
            states=bool(self.projections or self.last_state_loss),
            features=bool(self.matches.configs),
        )
        if self.projections:
            return outputs, [self.projections[str(shape)](outputs.states[shape].to(self.dtype)) for shape in shapes]
        if qkv_layer:
            return outputs, [outputs.qkv]
        return outputs, []

    def _compute_relation_loss(self, teacher_qkv: Tensor, student_qkv: Sequence[Tensor], batch: Batch) -> Tensor:
        assert self.settings.relation_heads
        return compute_relation_loss(teacher_qkv, student_qkv, batch, self.settings.relation_heads)

    @override
    def compute_dev_scores(self) -> dict[str, float]:
        dev_set = self.dev_set
        if not isinstance(dev_set, EvaluationSet):
            return self._compute_dev_relation_losses(dev_set)
        if dev_set.metric_name == AGREEMENT_METRIC:
            dev_set.teacher_predictions = self._teacher_dev_predictions
        dev_scores, self.subtask_scores = compute_task_scores(self.student, dev_set, self.distributed, self.dtype)
        return dev_scores

    def _compute_dev_relation_losses(self, rows: PackedSequences) -> dict[str, float]:
        """Return each subnet's relation loss per token, by shape."""
        distributed = self.distributed
        shapes = self.student.shapes
        teacher = self.teacher.model

        def compute_losses(row_indices: Array) -> Tensor:
            batch = Batch.from_sequences(rows.take(row_indices), distributed.device, self.dtype).to(distributed.device)
            teacher_qkv = self.teacher.get_outputs(batch)["qkv"]
            _outputs, student_qkv = self._run_student(batch, shapes)
            return torch.stack([self._compute_relation_loss(teacher_qkv, [qkv], batch) for qkv in student_qkv])

        loss_sums = torch.zeros(len(shapes), device=distributed.device)
        index_batches = split_into_batches(rows, teacher, distributed, self.dtype)
        for row_indices in distributed.iterate_local_batches(index_batches):
            for losses in compute_with_oom_retry(compute_losses, row_indices, [teacher, self.student], distributed):
                loss_sums += losses
        distributed.all_reduce_sum(loss_sums, "summing the dev losses")
        mean_losses = (loss_sums / len(rows.tokens)).tolist()
        return {str(shape): loss for shape, loss in zip(shapes, mean_losses, strict=True)}
