"""An on-disk cache of a frozen image encoder's features, so that each image is encoded once."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from stages.core.phases import report_phase
from stages.data.images import ImageRef
from stages.distributed.context import DistributedContext
from stages.models.architectures.image_encoder import IMAGE_ENCODER_BATCH_SIZE
from stages.models.base import Model
from stages.training.tensor_cache import TensorChunk, TensorSpecs, compute_byte_sizes, load_or_compute_tensors

logger = logging.getLogger(__name__)

IMAGE_FEATURES_DIRECTORY = "features"


@torch.no_grad()
def cache_image_features(
    model: Model,
    images: Sequence[ImageRef],
    step_directories: Sequence[Path],
    distributed: DistributedContext,
    dtype: torch.dtype,
) -> None:
    """Set the `feature_cache` of the model's image encoder, if it has a frozen one. Every rank calls this.

    Args:
        model: The model whose image encoder to run.
        images: The images to cache. Their features are [images, image tokens, width].
        step_directories: Searched in order for an existing cache. If there is none, it is written in the first.
        distributed: The process group.
        dtype: The dtype in which the features are computed and stored.
    """
    if not (model.vision and model.vision.encoder.is_frozen and images):
        return
    encoder = model.vision.encoder
    original_device = model.device

    cache_description = f"{encoder.compute_fingerprint()} {dtype} {''.join(images)}"
    cache_key = hashlib.blake2b(cache_description.encode(), digest_size=8).hexdigest()
    candidate_paths = [directory / IMAGE_FEATURES_DIRECTORY / cache_key / "done.json" for directory in step_directories]
    marker_path = distributed.run_on_rank_zero(partial(_select_marker_path, candidate_paths), "finding image features")
    feature_shape = (len(images), encoder.config.token_count, encoder.config.width)
    tensor_specs: TensorSpecs = {"features": (feature_shape, dtype)}
    if not distributed.run_on_rank_zero(marker_path.exists, "finding image features"):
        megabytes = compute_byte_sizes(tensor_specs)["features"] / 1e6
        logger.info(f"Computing the features of {len(images):,} images: {megabytes:,.0f} MB.")

    def compute_chunks(start: int) -> list[TensorChunk]:
        encoder_inputs = encoder.prepare_inputs(images[start : start + IMAGE_ENCODER_BATCH_SIZE])
        features = encoder.compute_features(encoder_inputs, dtype)
        return [("features", start + np.arange(len(features)), features.to("cpu", dtype))]

    encoder.to(distributed.device)
    encoder.feature_cache = None
    batch_starts = range(0, len(images), IMAGE_ENCODER_BATCH_SIZE)
    with report_phase("Computing image features", unit="images") as phase:
        tensors = load_or_compute_tensors(marker_path, tensor_specs, distributed, [batch_starts], compute_chunks, phase)
    encoder.to(original_device)
    index_by_hash = {image.content_hash: index for index, image in enumerate(images)}
    encoder.feature_cache = (index_by_hash, tensors["features"])


def _select_marker_path(candidate_paths: Sequence[Path]) -> Path:
    """Return the first path that exists, or else the first path."""
    for path in candidate_paths:
        if path.exists():
            return path
    return candidate_paths[0]
