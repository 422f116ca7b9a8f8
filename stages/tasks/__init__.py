"""Task kinds, one per module. No code outside this package branches on the kind."""

import importlib

from stages.config import KIND_SCHEMAS, BaseTaskConfig
from stages.config.task_kinds import TaskCapabilities
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.plugins import resolve_import_path
from stages.tasks.errors import HeadMismatchError, InvalidRowError
from stages.tasks.examples import Example
from stages.tasks.kind import Kind
from stages.tasks.metrics import Metric

__all__ = ["Example", "HeadMismatchError", "InvalidRowError", "Kind", "Metric", "TaskCapabilities", "create_task_kind"]


def create_task_kind(serialized_config: JsonDict) -> Kind:
    """Instantiate a built-in or plugin kind.

    Args:
        serialized_config: The fields of `BaseTaskConfig`, merged with any metadata from `Kind.infer_metadata`.

    Raises:
        StillhouseError: If a plugin cannot be imported or has the wrong base class.
    """
    settings = {name: value for name, value in serialized_config.items() if name in BaseTaskConfig.model_fields}
    metadata = {name: value for name, value in serialized_config.items() if name not in settings}
    task = BaseTaskConfig(**settings)
    if task.kind not in KIND_SCHEMAS:
        kind_class = _import_plugin_kind(task)
    elif task.kind == "text2text" and "tasks" in metadata:
        kind_class = _import_builtin_kind("mixture")
    elif metadata.get("label_weight") is not None:  # Only `SoftLabelReader` sets it. A weight of 0 is valid.
        kind_class = importlib.import_module("stages.tasks.soft_labels").get_soft_label_kind(task)
    elif task.multi_label:
        kind_class = _import_builtin_kind("multi_label")
    else:
        kind_class = _import_builtin_kind(task.kind)
    return kind_class(task, metadata)


def _import_builtin_kind(module_name: str) -> type[Kind]:
    return importlib.import_module(f"stages.tasks.{module_name}").KIND


def _import_plugin_kind(task: BaseTaskConfig) -> type[Kind]:
    kind_class = resolve_import_path(task.kind)
    if not (isinstance(kind_class, type) and issubclass(kind_class, Kind)):
        raise StillhouseError(f"`task.kind`: {task.kind} must be a subclass of stages.tasks.Kind.")
    if task.base in KIND_SCHEMAS:
        base_class = _import_builtin_kind(task.base)
        if not issubclass(kind_class, base_class):
            raise StillhouseError(
                f"`task.base` is {task.base}, so {task.kind} must be a subclass of "
                f"{base_class.__module__}.{base_class.__name__}. Correct or remove `task.base`."
            )
    return kind_class
