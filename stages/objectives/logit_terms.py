"""The terms of a distillation round that compare the student's logits with the teacher's."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from stages.config import DistillationConfig, is_import_path
from stages.core.plugins import resolve_import_path
from stages.data.sequences import PackedSequences
from stages.models.batch import Batch
from stages.models.layers.tensor_parallel import to_full_tensor
from stages.objectives.losses.logits import LogitLoss, apply_probability_shift
from stages.objectives.losses.ranking import RankingLoss
from stages.objectives.supervised import sum_item_losses
from stages.tasks.evaluation_set import EvaluationSet


def has_logit_terms(term_names: Collection[str]) -> bool:
    """Return whether any of the loss terms `term_names` uses the teacher's logits."""
    return any(name in ("logits", *RankingLoss.term_names) or is_import_path(name) for name in term_names)


class LogitTerms:
    """Computes the terms `logits`, `margin` and `listwise`, and those of plugins.

    In its methods, `student_logits` holds each subnet's logits for `batch`, as the head returns them.

    Args:
        settings: The round's settings, with their defaults applied.
        term_names: The names of the round's loss terms.
        dev_set: Provides the task's kind and tokenizer.
        class_count: The number of logits per item.
        device: The device of the logits.

    Attributes:
        plugin_losses: The plugin loss functions of the student's and the teacher's logits, by import path.
        logit_loss: The term `logits`, or None.
        ranking_loss: The terms `margin` and `listwise`, or None.
    """

    def __init__(
        self,
        settings: DistillationConfig,
        term_names: Collection[str],
        dev_set: EvaluationSet,
        class_count: int,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.kind = dev_set.kind
        self.plugin_losses = {name: resolve_import_path(name) for name in term_names if is_import_path(name)}
        self.logit_loss: LogitLoss | None = None
        if "logits" in term_names:
            self.logit_loss = LogitLoss(settings, self.kind, dev_set.tokenizer, class_count, device)
        self.ranking_loss: RankingLoss | None = None
        if settings.losses.compares_candidates:
            self.ranking_loss = RankingLoss(settings.batch_size, settings.temperature)

    @property
    def needs_batch_statistics(self) -> bool:
        """Whether an item's loss depends on the other items of its global batch."""
        if self.ranking_loss:
            return True
        return self.logit_loss is not None and self.logit_loss.schedule is not None

    def find_graph_obstacle(self) -> str | None:
        """Return the term that a CUDA graph cannot replay, if there is one."""
        if self.ranking_loss:
            return "the losses `margin` and `listwise`"
        if self.plugin_losses:
            return f"the plugin {next(iter(self.plugin_losses))}"
        return None

    def count_loss_items(self, rows: PackedSequences) -> dict[str, int]:
        """Return the number of items in `rows`, for each term."""
        item_count, _labelled_count = self.kind.count_items(rows)
        item_counts = dict.fromkeys(["logits", *self.plugin_losses], item_count)
        if self.ranking_loss:  # Synthetic rows are in no list, and add 0 to these terms.
            item_counts |= dict.fromkeys(self.ranking_loss.term_names, len(rows))
        return item_counts

    def compute_batch_statistics(
        self, student_logits: Sequence[Tensor], teacher_logits: Tensor, batch: Batch
    ) -> Tensor:
        """Return [subnets, ...]: the statistics of the ranking loss, or else those of the temperature schedule."""
        if self.ranking_loss:
            return self.ranking_loss.compute_statistics(student_logits, teacher_logits, batch)
        assert self.logit_loss
        student_items, teacher_items, item_mask = self._flatten_logits(student_logits, teacher_logits, batch)
        statistics = [
            self.logit_loss.compute_difficulty_statistics(items, teacher_items, item_mask) for items in student_items
        ]
        return torch.stack(statistics)

    def compute_item_losses(self, student_logits: Sequence[Tensor], teacher_logits: Tensor, batch: Batch) -> Tensor:
        """Return [subnets x items]: the term `logits` of each item that is not padding."""
        assert self.logit_loss
        student_items, teacher_items, item_mask = self._flatten_logits(student_logits, teacher_logits, batch)
        subnet_losses = []
        for items in student_items:
            item_losses = self.logit_loss(items, teacher_items, item_mask, None)
            if item_mask is not None:
                item_losses = item_losses[item_mask]
            subnet_losses.append(item_losses)
        return torch.cat(subnet_losses)

    def __call__(
        self, student_logits: Sequence[Tensor], teacher_logits: Tensor, batch: Batch, batch_statistics: Tensor | None
    ) -> dict[str, Tensor]:
        """Return each term, summed over subnets and items. `StepContext` describes `batch_statistics`."""
        student_items, teacher_items, item_mask = self._flatten_logits(student_logits, teacher_logits, batch)
        losses_by_subnet = {}
        for name, loss_function in self.plugin_losses.items():
            losses_by_subnet[name] = [loss_function(items, teacher_items) for items in student_items]
        if self.logit_loss:
            losses_by_subnet["logits"] = []
            for subnet_index, items in enumerate(student_items):
                statistics = None
                if self.logit_loss.schedule and batch_statistics is not None:
                    statistics = batch_statistics[subnet_index]
                losses_by_subnet["logits"].append(self.logit_loss(items, teacher_items, item_mask, statistics))

        loss_sums = {}
        for name, subnet_losses in losses_by_subnet.items():
            item_losses = torch.stack(subnet_losses).sum(0)
            loss_sums[name] = sum_item_losses(item_losses, teacher_items, item_mask)
        if self.ranking_loss:
            loss_sums |= self.ranking_loss(student_logits, teacher_logits, batch, batch_statistics)
        return loss_sums

    def _flatten_logits(
        self, student_logits: Sequence[Tensor], teacher_logits: Tensor, batch: Batch
    ) -> tuple[list[Tensor], Tensor, Tensor | None]:
        """Return each subnet's and the teacher's logits as [items, classes], and an item mask.

        The mask is [items] and False at padding, or None if there is no padding.
        """
        teacher_items, item_mask = self.kind.flatten_logits(teacher_logits, batch)
        if item_mask is None:  # The only possible padding is then the rows that fill a `StaticShape`.
            item_mask = batch.row_mask
        if self.settings.probability_shift:
            labels, is_labelled = self.kind.targets(batch)
            teacher_items = apply_probability_shift(teacher_items, labels, is_labelled)
        student_items = [self.kind.flatten_logits(to_full_tensor(logits), batch)[0] for logits in student_logits]
        return student_items, teacher_items, item_mask
