"""The defaults and the validation of `task.mixture`."""

from typing import TYPE_CHECKING, Any

from stages.config.base_task import SamplingConfig

if TYPE_CHECKING:
    from stages.config.task import TaskConfig

_PER_SUBTASK_SETTINGS = {"target", "choices", "columns", "format", "dataset", "subset"}


def apply_mixture_defaults(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Return `raw_config` with `text2text` as the default kind of the mixture and of each of its tasks."""
    defaults = {"kind": "text2text"}
    subtasks = []
    for subtask in raw_config["mixture"]:
        if isinstance(subtask, dict):
            if "mixture" in subtask:
                raise ValueError("a `mixture` cannot hold another")
            subtask = defaults | subtask
        subtasks.append(subtask)
    return defaults | raw_config | {"mixture": subtasks}


def check_mixture(task: "TaskConfig") -> None:
    """Raise `ValueError` if `task.mixture` is invalid, or conflicts with another setting of `task`."""
    if not task.mixture:
        if task.sampling:
            raise ValueError("`sampling` is for a `mixture`")
        return
    misplaced_settings = task.model_fields_set & _PER_SUBTASK_SETTINGS
    if misplaced_settings:
        raise ValueError(f"in a `mixture`, each task has its own `{min(misplaced_settings)}`")
    _check_subtask_weights(task.mixture, task.sampling)
    if task.train or task.dev or task.test:
        raise ValueError("in a `mixture`, each task names its own `train`, `dev` and `test`")
    names = {subtask.name for subtask in task.mixture if subtask.name is not None}
    if len(names) < len(task.mixture):
        raise ValueError("give each task of the `mixture` a `name` of its own")
    for subtask in task.mixture:
        _check_subtask(subtask)
    if all(subtask.held_out for subtask in task.mixture):
        raise ValueError("every task of the `mixture` is held out")


def _check_subtask_weights(subtasks: tuple["TaskConfig", ...], sampling: SamplingConfig | None) -> None:
    """Require either no weights, or no `sampling` and a weight on exactly the tasks that are not held out."""
    if all(subtask.weight is None for subtask in subtasks):
        return
    only_trained_tasks_have_weights = all(bool(subtask.weight) != bool(subtask.held_out) for subtask in subtasks)
    if sampling or not only_trained_tasks_have_weights:
        raise ValueError("give a `weight` to every trained task and no `sampling`, or give no `weight`")


def _check_subtask(subtask: "TaskConfig") -> None:
    name = subtask.name
    if not subtask.is_generative or subtask.answers:
        raise ValueError(f"{name}: a `mixture` takes `text2text` and the kinds with images, without `answers`")
    if subtask.generation or subtask.sampling or subtask.label_smoothing or subtask.loss:
        raise ValueError(f"{name}: `generation`, `sampling`, `loss` and `label_smoothing` go beside `mixture`")
    if subtask.held_out and (subtask.train or subtask.dev or not subtask.test):
        raise ValueError(f"{name} is held out: give its rows as `test`, with no `train` or `dev`")
    if not (subtask.held_out or subtask.train):
        raise ValueError(f"{name} needs `train`, or `held_out: true`")
    if not all(template.target for template in subtask.all_templates):
        raise ValueError(f"{name}: each template needs a `target`")
