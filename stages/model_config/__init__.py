"""A model's architecture, read from its directory without loading weights.

The scheduler imports this package, so it imports no torch. To support another model family, add a parser to `FAMILIES`
in `families.py`.
"""

from stages.model_config.decoder import DecoderConfig
from stages.model_config.encoder import ModelConfig
from stages.model_config.families import ENCODER_FAMILIES, NATIVE_ACTIVATIONS, NATIVE_FAMILIES
from stages.model_config.files import (
    GENERATION_FILE,
    IMAGE_ENCODER_DIRECTORY,
    IMAGE_PROCESSOR_FILE,
    SENTENCE_TRANSFORMERS_FILE_PATTERNS,
    SUPERNET_FILE,
    VISION_WEIGHTS_FILE,
    WEIGHTS_FILE,
    WEIGHTS_INDEX_FILE,
    find_weight_files,
    read_model_class_name,
    read_shard_names,
)
from stages.model_config.head import (
    HUGGINGFACE_HEAD_SUFFIXES,
    MULTI_LABEL_PROBLEM_TYPE,
    REGRESSION_PROBLEM_TYPE,
    HeadConfig,
    HeadType,
)
from stages.model_config.inspection import check_head_is_supported, infer_task_from_head, read_supernet_shapes
from stages.model_config.vision import LOCATION_TOKEN_COUNT, VisionConfig

__all__ = [
    "ENCODER_FAMILIES",
    "GENERATION_FILE",
    "HUGGINGFACE_HEAD_SUFFIXES",
    "IMAGE_ENCODER_DIRECTORY",
    "IMAGE_PROCESSOR_FILE",
    "LOCATION_TOKEN_COUNT",
    "MULTI_LABEL_PROBLEM_TYPE",
    "NATIVE_ACTIVATIONS",
    "NATIVE_FAMILIES",
    "REGRESSION_PROBLEM_TYPE",
    "SENTENCE_TRANSFORMERS_FILE_PATTERNS",
    "SUPERNET_FILE",
    "VISION_WEIGHTS_FILE",
    "WEIGHTS_FILE",
    "WEIGHTS_INDEX_FILE",
    "DecoderConfig",
    "ModelConfig",
    "HeadConfig",
    "HeadType",
    "VisionConfig",
    "check_head_is_supported",
    "find_weight_files",
    "infer_task_from_head",
    "read_model_class_name",
    "read_shard_names",
    "read_supernet_shapes",
]
