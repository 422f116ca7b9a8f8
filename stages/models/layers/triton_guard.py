"""The fallback from Triton kernels to PyTorch operations. This module does not import Triton."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from stages.models.layers.kernels import HALF_DTYPES

logger = logging.getLogger(__name__)

MAX_FAILURE_REASON_LENGTH = 200

Result = TypeVar("Result")


class TritonGuard:
    """Runs Triton kernels until their first failure.

    They fail if Triton, a C compiler or Python's headers are missing.

    Args:
        operation_name: What the kernels compute, as the subject of the warning about their failure.

    Attributes:
        failure_reason: The type and first line of the error that disabled the kernels, or None.
    """

    def __init__(self, operation_name: str) -> None:
        self.operation_name = operation_name
        self.failure_reason: str | None = None

    def supports_inputs(self, inputs: Sequence[Tensor]) -> bool:
        """Return whether the kernels accept `inputs`."""
        return all(tensor.is_cuda and tensor.dtype in HALF_DTYPES for tensor in inputs)

    def run_kernels(self, function: Callable[[], Result], inputs: Sequence[Tensor]) -> Result | None:
        """Return the result of `function`, which imports and launches kernels on `inputs`, or None if it cannot run."""
        if self.failure_reason is not None or not self.supports_inputs(inputs):
            return None
        try:
            return function()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's import, build and compile errors have no common base class.
            first_line = str(error).partition("\n")[0]
            self.failure_reason = f"{type(error).__name__}: {first_line[:MAX_FAILURE_REASON_LENGTH]}"
        logger.warning(
            f"{self.operation_name} uses slower PyTorch operations, because its Triton kernels failed "
            f"({self.failure_reason}). They need Triton, a C compiler and Python's development headers."
        )
        return None
