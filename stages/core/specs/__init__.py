"""Step specifications: the inputs that a step may read, and the cache key that is derived from them."""

from stages.core.specs.base import CACHE_KEY_LENGTH, ArtifactRef, StepSpec
from stages.core.specs.data import (
    READER_VERSION,
    AnnotateSpec,
    AnnotatorMethod,
    AnnotatorSpec,
    IndexSpec,
    MineSpec,
    ShardSpec,
    SoftLabelSpec,
)
from stages.core.specs.evaluation import (
    CompareSpec,
    EvaluateSpec,
    EvaluationInputs,
    ExportSpec,
    MeasurementInputs,
    MeasureSpec,
    ReleaseRef,
    ScoreSpec,
    ScoreTeacherSpec,
)
from stages.core.specs.models import DistillSpec, ImageEncoderSpec, MergeSpec, PruneSpec, StudentRef, TeacherSpec
from stages.core.specs.task import SEARCH_FILE_KEYS, ResolvedTaskConfig, SplitRef

__all__ = [
    "AnnotateSpec",
    "AnnotatorMethod",
    "AnnotatorSpec",
    "ArtifactRef",
    "CACHE_KEY_LENGTH",
    "CompareSpec",
    "DistillSpec",
    "EvaluateSpec",
    "EvaluationInputs",
    "ExportSpec",
    "ImageEncoderSpec",
    "IndexSpec",
    "MeasureSpec",
    "MeasurementInputs",
    "MergeSpec",
    "MineSpec",
    "PruneSpec",
    "READER_VERSION",
    "ReleaseRef",
    "ResolvedTaskConfig",
    "SEARCH_FILE_KEYS",
    "SPEC_CLASSES_BY_STAGE",
    "ScoreSpec",
    "ScoreTeacherSpec",
    "ShardSpec",
    "SoftLabelSpec",
    "SplitRef",
    "StepSpec",
    "StudentRef",
    "TeacherSpec",
]

SPEC_CLASSES_BY_STAGE: dict[str, type[StepSpec]] = {
    spec_class.stage: spec_class for spec_class in StepSpec.__subclasses__()
}
