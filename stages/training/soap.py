"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbasis of each weight matrix's gradient covariance.

Relative to the forward and backward passes, rotating one side of a matrix costs its size divided by the batch's token
count. So the larger side is rotated only up to `MAX_LARGER_SIDE`: a feed-forward's costs more than it gains.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from stages.training.streams import StreamPool

BETAS = (0.9, 0.95)
COVARIANCE_DECAY = 0.97
DIAGONAL_RAMP = 1e-2  # Relative to the mean eigenvalue.
MAX_LARGER_SIDE = 256
EIGENBASIS_INTERVAL = 40  # Updates between eigendecompositions. Before the first interval, they are at powers of 2.
FIRST_EIGENBASIS_UPDATE = 2  # The first update creates the state, and the second adds the first covariance.


def is_eigenbasis_due(update_count: int) -> bool:
    """Return whether to update the eigenbases after `update_count` updates. After none, they become the identity."""
    if update_count < EIGENBASIS_INTERVAL:
        return update_count.bit_count() <= 1
    return update_count % EIGENBASIS_INTERVAL == 0


def compute_eigenbasis(covariance: Tensor) -> Tensor:
    """Return the eigenvectors as columns. A small diagonal ramp keeps rounding from choosing those of a null space."""
    ramp = torch.linspace(0, DIAGONAL_RAMP, len(covariance), device=covariance.device)
    perturbed = covariance + torch.diag(ramp * covariance.diagonal().mean())
    perturbed.nan_to_num_(0, 0, 0)  # The trainer reports a divergence later, so `eigh` must not fail on it.
    return torch.linalg.eigh(perturbed).eigenvectors.contiguous()


def compute_eigenbases(covariances: list[Tensor]) -> list[Tensor]:
    """Return `compute_eigenbasis` of each of `covariances`, on its device.

    A GPU decomposes small matrices slowly and one at a time, so the host's cores decompose them in parallel.
    """
    if all(covariance.is_cpu for covariance in covariances):
        return [compute_eigenbasis(covariance) for covariance in covariances]
    host_covariances = [covariance.cpu() for covariance in covariances]
    thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            host_bases = list(pool.map(compute_eigenbasis, host_covariances))
    finally:
        torch.set_num_threads(thread_count)
    return [basis.to(covariances[0].device) for basis in host_bases]


def _view_as_matrix(tensor: Tensor, side: int) -> Tensor:
    """Return a view that has the output channels in its rows if `side` is 0, or the input channels if it is 1."""
    matrix = tensor.view(-1, tensor.shape[-1])
    return matrix.T if side else matrix


def _list_rotated_sides(weight: Tensor) -> list[int]:
    sizes = _view_as_matrix(weight, 0).shape
    return [side for side, size in enumerate(sizes) if size <= max(min(sizes), MAX_LARGER_SIDE)]


def _transform_sides(tensor: Tensor, transforms: dict[int, Tensor]) -> None:
    """Replace the channels of each side of `tensor` with their product with that side's square matrix."""
    matrix = _view_as_matrix(tensor, 0)
    if len(transforms) == 2:
        torch.mm(transforms[0] @ matrix, transforms[1].T, out=matrix)
    elif 0 in transforms:
        matrix.copy_(transforms[0] @ matrix)
    else:
        matrix.copy_(matrix @ transforms[1].T)


class SoapPreconditioner:
    """Turns an AdamW optimizer into SOAP, through hooks that a CUDA graph can capture.

    The hooks rotate the gradients and zero the weights, so that AdamW leaves its update in the weights. They then
    rotate that update back. The covariances and eigenbases are in AdamW's state, so checkpoints include them.

    Args:
        optimizer: AdamW, with `BETAS`.
        group_index: The index of its parameter group of weight matrices.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, group_index: int) -> None:
        self.optimizer = optimizer
        self.group_index = group_index
        self.weights: list[Tensor] = optimizer.param_groups[group_index]["params"]
        self._previous_weights = [torch.empty_like(weight) for weight in self.weights]
        self.stream_pool = StreamPool(self.weights[0].device)
        optimizer.register_step_pre_hook(self._prepare_update)
        optimizer.register_step_post_hook(self._apply_update)

    @torch.no_grad()
    def _prepare_update(self, *_hook_arguments: object) -> None:
        torch._foreach_copy_(self._previous_weights, self.weights)
        torch._foreach_zero_(self.weights)
        self.stream_pool.run_concurrently([partial(self._rotate_gradient, weight) for weight in self.weights])

    def _rotate_gradient(self, weight: Tensor) -> None:
        state = self.optimizer.state[weight]
        if not state:  # AdamW's first step creates the state, and its basis is the identity.
            return
        assert weight.grad is not None
        sides = _list_rotated_sides(weight)
        for side in sides:
            matrix = _view_as_matrix(weight.grad, side)
            state[f"covariance_{side}"].addmm_(matrix, matrix.T, beta=COVARIANCE_DECAY)
        _transform_sides(weight.grad, {side: state[f"basis_{side}"].T for side in sides})

    @torch.no_grad()
    def _apply_update(self, *_hook_arguments: object) -> None:
        calls = []
        for weight in self.weights:
            state = self.optimizer.state[weight]
            sides = _list_rotated_sides(weight)
            for side in sides:
                if f"basis_{side}" not in state:
                    size = len(_view_as_matrix(weight, side))
                    state[f"covariance_{side}"] = weight.new_zeros(size, size)
                    state[f"basis_{side}"] = torch.eye(size, device=weight.device)
            calls.append(partial(_transform_sides, weight, {side: state[f"basis_{side}"] for side in sides}))
        self.stream_pool.run_concurrently(calls)
        group = self.optimizer.param_groups[self.group_index]
        decay_factor = 1 - group["lr"] * group["weight_decay"]
        torch._foreach_mul_(self._previous_weights, decay_factor)
        torch._foreach_add_(self.weights, self._previous_weights)

    @torch.no_grad()
    def update_eigenbases(self, broadcast: Callable[[Tensor], None]) -> None:
        """Decompose the covariances, and rotate the momentum to the new bases. It synchronizes with the device.

        The second moments stay with the rank of their eigenvalue. Rotating them would leak the largest into the
        smallest, which weakens the preconditioning.

        Args:
            broadcast: Overwrites a tensor with that of rank 0. Eigenvectors are not unique, so ranks could differ.
        """
        states_and_sides = []
        for weight in self.weights:
            state = self.optimizer.state[weight]
            if state:
                states_and_sides += [(state, side) for side in _list_rotated_sides(weight)]
        bases = compute_eigenbases([state[f"covariance_{side}"] for state, side in states_and_sides])
        for (state, side), basis in zip(states_and_sides, bases, strict=True):
            broadcast(basis)
            change_of_basis = basis.T @ state[f"basis_{side}"]
            _transform_sides(state["exp_avg"], {side: change_of_basis})
            state[f"basis_{side}"].copy_(basis)

    def reset_moments(self) -> None:
        """Restart AdamW's estimates for the weight matrices, which began in the identity basis."""
        for weight in self.weights:
            for name in ("exp_avg", "exp_avg_sq", "step"):
                self.optimizer.state[weight][name].zero_()
