"""Selects the subnets that one step of a supernet trains."""

from collections.abc import Sequence

import numpy as np

from stages.config import ModelShape

SANDWICH_RNG_STREAM = 4  # Separates the choice of subnets from the other draws that use the run's seed.


def sample_sandwich_shapes(shapes: Sequence[ModelShape], seed: int, step: int) -> list[ModelShape]:
    """Select a step's subnets by the sandwich rule: the smallest width, the largest and a random one between them.

    Every depth of those widths is selected, because one forward pass computes all depths.
    """
    widths = sorted({shape.hidden_size for shape in shapes})
    if len(widths) > 3:
        rng = np.random.default_rng([seed, SANDWICH_RNG_STREAM, step])
        widths = [widths[0], rng.choice(widths[1:-1]), widths[-1]]
    return [shape for shape in shapes if shape.hidden_size in widths]
