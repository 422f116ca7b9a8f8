"""The names of a plan's steps, for code that has no plan or that reads the steps of an earlier one."""

import re
from collections.abc import Callable
from typing import NamedTuple

from pipeline.planning.search import mines_candidates
from stages.config import Params


class _StepDefinition(NamedTuple):
    """What is known about a step without its spec.

    Attributes:
        name: The step's name. `{round}` stands for the number of each entry of `distill`.
        is_planned: Whether a project with the given params has the step. None if that depends on the selected model.
        is_embedder_step: Whether the step runs a search task's embedder.
    """

    name: str
    is_planned: Callable[[Params], bool] | None
    is_embedder_step: bool = False


def _has_mined_candidates(params: Params) -> bool:
    return params.task is not None and mines_candidates(params.task)


def _has_index(params: Params) -> bool:
    has_document_index = params.task is not None and params.task.declared_capabilities.has_document_index
    return has_document_index or _has_mined_candidates(params)


def _has_search_task(params: Params) -> bool:
    return params.task is not None and params.task.declared_capabilities.is_search


# Every step that `Plan` can add, in the order in which it adds them.
_STEP_DEFINITIONS = (
    _StepDefinition("annotate", lambda params: params.annotator is not None),
    _StepDefinition("index", _has_index, is_embedder_step=True),
    _StepDefinition("mine", _has_mined_candidates, is_embedder_step=True),
    _StepDefinition("shard-task", lambda params: params.task is not None),
    _StepDefinition("shard-corpus", lambda params: bool(params.corpus)),
    _StepDefinition("shard-general", lambda params: bool(params.general_corpus)),
    _StepDefinition("teacher-likelihood", lambda params: bool(params.teacher.self_critical)),
    _StepDefinition("teacher", lambda _: True),
    _StepDefinition("distill-{round}", lambda _: True),
    _StepDefinition("prune", lambda _: True),
    _StepDefinition("score-teacher", _has_search_task),
    _StepDefinition("measure", lambda _: True),
    _StepDefinition("evaluate", lambda _: True),
    _StepDefinition("finish", None),
    _StepDefinition("dropped_layers", None),
    _StepDefinition("labels_only", None),
    _StepDefinition("export", lambda params: params.task is not None),
)
STEP_NAME_PATTERN = re.compile("|".join(step.name.format(round=r"\d+") for step in _STEP_DEFINITIONS))
EMBEDDER_STEP_NAMES = frozenset(step.name for step in _STEP_DEFINITIONS if step.is_embedder_step)


def list_step_names(params: Params) -> list[str]:
    """Return the names that `Plan` gives the steps up to `evaluate`, and `export`, without reading a model."""
    step_names = []
    for step in _STEP_DEFINITIONS:
        if step.is_planned is None or not step.is_planned(params):
            continue
        if "{round}" in step.name:
            step_names += [step.name.format(round=number) for number in range(1, params.round_count + 1)]
        else:
            step_names.append(step.name)
    return step_names
