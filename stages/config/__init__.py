"""The schema of a params file, with one module per section. The scheduler imports it, so it imports no torch."""

from stages.config.base import (
    CACHE_KEY_EXCLUDED_FIELDS,
    CYCLE_LENGTHS_BY_EFFORT,
    IMAGE_EXTENSIONS,
    BaseConfig,
    Column,
    FileFormat,
    ModelShape,
    is_import_path,
)
from stages.config.base_task import BaseTaskConfig, GenerationConfig, PromptsConfig, SamplingConfig, TemplateConfig
from stages.config.distill import DistillationConfig, LossWeightsConfig, TemperatureScheduleConfig
from stages.config.export import ExportConfig, ExportOptions
from stages.config.goal import GoalConfig
from stages.config.launch import PARALLELISM_ENV_VAR, LaunchConfig, ParallelismConfig
from stages.config.matches import FeatureLossConfig
from stages.config.params import Params
from stages.config.publish import PublishConfig
from stages.config.serving import ServingConfig
from stages.config.task import ClassConfig, TaskConfig
from stages.config.task_kinds import KIND_SCHEMAS
from stages.config.teacher import AnnotatorConfig, TeacherConfig
from stages.config.training import TrainingConfig

__all__ = [
    "CACHE_KEY_EXCLUDED_FIELDS",
    "CYCLE_LENGTHS_BY_EFFORT",
    "IMAGE_EXTENSIONS",
    "KIND_SCHEMAS",
    "PARALLELISM_ENV_VAR",
    "AnnotatorConfig",
    "BaseConfig",
    "BaseTaskConfig",
    "ClassConfig",
    "Column",
    "DistillationConfig",
    "ExportConfig",
    "ExportOptions",
    "FeatureLossConfig",
    "FileFormat",
    "GenerationConfig",
    "GoalConfig",
    "LaunchConfig",
    "LossWeightsConfig",
    "ModelShape",
    "ParallelismConfig",
    "Params",
    "PromptsConfig",
    "PublishConfig",
    "SamplingConfig",
    "ServingConfig",
    "TaskConfig",
    "TeacherConfig",
    "TemperatureScheduleConfig",
    "TemplateConfig",
    "TrainingConfig",
    "is_import_path",
]
