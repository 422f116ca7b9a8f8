"""Losses that compare the scores of one query's candidates: margin MSE and listwise KL divergence.

A candidate list can be divided among micro-batches and ranks. Each loss is therefore written as a sum over rows, given
per-list statistics that are constants. That sum has the value and the gradient of the loss over whole lists.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stages.models.batch import Batch


def compute_list_statistics(
    scores: Tensor, teacher_scores: Tensor, list_indices: Tensor, list_count: int, temperature: float
) -> Tensor:
    """Return [list_count, 4] sums over each list's rows, which can be added up over micro-batches and ranks.

    They are the row count, the residual, and the student's and the teacher's softmax numerators, in float64.

    Args:
        scores: The student's logits, [rows].
        teacher_scores: [rows].
        list_indices: [rows], each row's list in the global batch. It is negative for a row that is in no list.
        list_count: An upper bound on the number of lists in the global batch.
        temperature: Divides the scores before the softmax.
    """
    scores = scores.detach().double()
    teacher_scores = teacher_scores.double()
    summands = torch.stack(
        [
            torch.ones_like(scores),
            scores - teacher_scores,
            (scores / temperature).exp(),
            (teacher_scores / temperature).exp(),
        ],
        dim=1,
    )
    summands = summands * (list_indices >= 0)[:, None]
    return summands.new_zeros(list_count, 4).index_add_(0, list_indices.clamp(min=0), summands)


def compute_ranking_losses(
    scores: Tensor, teacher_scores: Tensor, list_indices: Tensor, statistics: Tensor, temperature: float
) -> dict[str, Tensor]:
    """Return the losses `margin` and `listwise`, summed over the rows that are in a list.

    `margin` (Hofstätter et al. 2020, arXiv 2010.02666) is the squared error of the score differences between a row and
    each row of its list, averaged over that list. `listwise` is KL(teacher || student) of the softmax over a list,
    times the temperature squared and the list's length. `compute_list_statistics` describes the arguments, and
    `statistics` is its sum over the global batch.
    """
    is_in_list = list_indices >= 0
    scores = scores[is_in_list].double()
    teacher_scores = teacher_scores[is_in_list].double()
    row_counts, residual_sums, partitions, teacher_partitions = statistics[list_indices[is_in_list]].unbind(1)

    # Summed over a list, the mean squared difference of two residuals is twice their squared deviation from the mean.
    margin_losses = 2 * (scores - teacher_scores - residual_sums / row_counts).square()

    log_probs = scores / temperature - partitions.log()
    teacher_log_probs = teacher_scores / temperature - teacher_partitions.log()
    teacher_probs = teacher_log_probs.exp()
    # The last two terms sum to zero over a list, and supply the gradient of the partition function.
    divergences = teacher_probs * (teacher_log_probs - log_probs) + log_probs.exp() - teacher_probs
    listwise_losses = temperature**2 * row_counts * divergences
    return {"margin": margin_losses.sum().float(), "listwise": listwise_losses.sum().float()}


class RankingLoss:
    """The loss terms `margin` and `listwise`. Its methods take logits of shape [rows, 1].

    Args:
        list_count: An upper bound on the number of lists in a global batch.
        temperature: Divides the scores before the softmax of `listwise`.
    """

    term_names = ("margin", "listwise")

    def __init__(self, list_count: int, temperature: float) -> None:
        self.list_count = list_count
        self.temperature = temperature

    def compute_statistics(self, student_logits: Sequence[Tensor], teacher_logits: Tensor, batch: Batch) -> Tensor:
        """Return [subnets, list_count, 4]: the result of `compute_list_statistics` for each subnet."""
        list_indices = _get_list_indices(batch)
        statistics = [
            compute_list_statistics(logits[:, 0], teacher_logits[:, 0], list_indices, self.list_count, self.temperature)
            for logits in student_logits
        ]
        return torch.stack(statistics)

    def __call__(
        self, student_logits: Sequence[Tensor], teacher_logits: Tensor, batch: Batch, batch_statistics: Tensor | None
    ) -> dict[str, Tensor]:
        """Return each term, summed over subnets and rows.

        `batch_statistics` is the sum of `compute_statistics` over the global batch, or None if that is `batch`.
        """
        if batch_statistics is None:
            batch_statistics = self.compute_statistics(student_logits, teacher_logits, batch)
        list_indices = _get_list_indices(batch)
        subnet_losses = [
            compute_ranking_losses(logits[:, 0], teacher_logits[:, 0], list_indices, statistics, self.temperature)
            for logits, statistics in zip(student_logits, batch_statistics, strict=True)
        ]
        return {name: torch.stack([losses[name] for losses in subnet_losses]).sum() for name in self.term_names}


def _get_list_indices(batch: Batch) -> Tensor:
    return batch.values[:, 0].long()
