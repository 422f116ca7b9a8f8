"""Loss functions between a student's intermediate features and its teacher's.

Each returns a scalar: a sum over the units that `LOSS_REDUCTION_UNITS` names, excluding padding.

States are [rows, length, channels], with a `token_mask` of [rows, length]. Attention scores are
[rows, heads, queries, keys], taken before the softmax, with a `pair_mask` of [rows, queries, keys]. Masks are false
for padding.
"""

import torch.nn.functional as F
from torch import Tensor

from stages.models.batch import ATTENTION_MASK_VALUE


def compute_state_mse(student: Tensor, teacher: Tensor, token_mask: Tensor) -> Tensor:
    """Return the squared error, averaged over channels and summed over tokens."""
    token_losses = (student - teacher).square().mean(-1)
    return (token_losses * token_mask).sum()


def compute_state_cosine_loss(student: Tensor, teacher: Tensor, token_mask: Tensor) -> Tensor:
    """Return the cosine distance summed over tokens, as in DistilBERT (Sanh et al. 2019)."""
    token_losses = 1 - F.cosine_similarity(student, teacher, -1)
    return (token_losses * token_mask).sum()


def compute_pkd_loss(student: Tensor, teacher: Tensor, token_mask: Tensor) -> Tensor:
    """Return the squared distance between the L2-normalized states of the first token, summed over rows.

    This is patient knowledge distillation (PKD; Sun et al. 2019, arXiv 1908.09355). `token_mask` is unused, since the
    first token is never padding.
    """
    student_first_states = F.normalize(student[:, 0])
    teacher_first_states = F.normalize(teacher[:, 0])
    return (student_first_states - teacher_first_states).square().sum()


def compute_fsp_loss(student: tuple[Tensor, Tensor], teacher: tuple[Tensor, Tensor], token_mask: Tensor) -> Tensor:
    """Return the MSE of the Gram matrices between two layers' channels, summed over rows.

    This is the flow of solution procedure loss (FSP; Yim et al. 2017). `student` and `teacher` each hold the states of
    a lower layer and of an upper layer. It is not in `STATE_LOSSES`, whose functions take the states of one layer.
    """
    row_lengths = token_mask.sum(1, keepdim=True)
    token_weights = (token_mask / row_lengths)[..., None]  # [rows, length, 1]
    student_lower, student_upper = student
    teacher_lower, teacher_upper = teacher
    student_gram = (student_lower * token_weights).mT @ student_upper  # [rows, channels, channels]
    teacher_gram = (teacher_lower * token_weights).mT @ teacher_upper
    return (student_gram - teacher_gram).square().mean((1, 2)).sum()


def compute_nst_loss(student: Tensor, teacher: Tensor, token_mask: Tensor) -> Tensor:
    """Return the squared error of the Gram matrices between tokens, summed over token pairs.

    This is neuron selectivity transfer (NST; Huang and Wang 2017, arXiv 1707.01219): the maximum mean discrepancy with
    a quadratic kernel.
    """
    student_gram = student @ student.mT / student.shape[-1]  # [rows, length, length]
    teacher_gram = teacher @ teacher.mT / teacher.shape[-1]
    pair_mask = token_mask[:, :, None] & token_mask[:, None]
    return ((student_gram - teacher_gram).square() * pair_mask).sum()


def compute_attention_mse(student: Tensor, teacher: Tensor, pair_mask: Tensor) -> Tensor:
    """Return the squared error, averaged over heads and summed over pairs, as in TinyBERT (Jiao et al. 2020)."""
    pair_losses = (student - teacher).square().mean(1)
    return (pair_losses * pair_mask).sum()


def compute_attention_cross_entropy(student: Tensor, teacher: Tensor, pair_mask: Tensor) -> Tensor:
    """Return the cross-entropy of the attention distributions, averaged over heads and summed over queries."""
    is_padding = ~pair_mask[:, None]
    student_scores = student.masked_fill(is_padding, ATTENTION_MASK_VALUE)
    teacher_scores = teacher.masked_fill(is_padding, ATTENTION_MASK_VALUE)
    teacher_probabilities = teacher_scores.softmax(-1)
    student_log_probabilities = student_scores.log_softmax(-1)
    pair_log_likelihoods = (teacher_probabilities * student_log_probabilities).mean(1)  # [rows, queries, keys]
    return -(pair_log_likelihoods * pair_mask).sum()


STATE_LOSSES = {
    "mse": compute_state_mse,
    "cosine": compute_state_cosine_loss,
    "pkd": compute_pkd_loss,
    "nst": compute_nst_loss,
}
ATTENTION_LOSSES = {"mse": compute_attention_mse, "ce": compute_attention_cross_entropy}

# What a loss sums over, keyed by (is_attention_feature, loss name). A loss that is not listed sums over tokens.
LOSS_REDUCTION_UNITS = {
    (False, "pkd"): "rows",
    (False, "fsp"): "rows",
    (False, "nst"): "pairs",
    (True, "mse"): "pairs",
}
