"""The rounds of a params file without a `distill` section, and the recipe of a round without a duration."""

from collections.abc import Sequence
from typing import Any

from pipeline.planning.rounds import DEFAULT_SUBNET_DEPTHS, MAX_DEFAULT_LAYERS, derive_default_grid
from stages.config import CYCLE_LENGTHS_BY_EFFORT, DistillationConfig, LaunchConfig, Params, TaskConfig
from stages.config.task_kinds import TaskCapabilities
from stages.core.errors import StillhouseError
from stages.model_config import ModelConfig

TOKEN_LEVEL_DEPTHS = (MAX_DEFAULT_LAYERS, 4)
TEXT_PAIR_DEPTHS = (4, 3)  # On SICK, subnets with two layers scored 14 to 32 points less than those with three.
MIN_EMBEDDER_DEPTH = 2  # On SciFact, a subnet with one layer retrieved worse than static embeddings.


def _derive_supernet_grid(teacher: ModelConfig, task: TaskConfig) -> dict[str, Any]:
    """Return the `layers` and `hidden` of the default supernet, which is smaller than round 1's student."""
    single_student = derive_default_grid(teacher, "minilm")
    (single_depth,) = single_student["layers"]
    (single_hidden_size,) = single_student["hidden"]
    is_teacher_wide = single_hidden_size < teacher.hidden_size
    hidden_sizes = derive_default_grid(teacher, "ofa")["hidden"]  # Three, largest first.

    if task.prefers_deep_students:  # At equal FLOPs, tagging and QA gain more from depth than from width.
        depths = [min(depth, teacher.num_layers) for depth in TOKEN_LEVEL_DEPTHS]
        return {"layers": depths, "hidden": hidden_sizes[:2] if is_teacher_wide else hidden_sizes[1:]}
    if len(task.text) > 1 and not task.declared_capabilities.is_bi_encoder:
        depths = [min(depth, teacher.num_layers) for depth in TEXT_PAIR_DEPTHS]
        return {"layers": depths, "hidden": hidden_sizes if is_teacher_wide else hidden_sizes[1:]}
    max_depth = single_depth if is_teacher_wide else max(1, single_depth - 1)
    return {"layers": [min(depth, max_depth) for depth in DEFAULT_SUBNET_DEPTHS], "hidden": hidden_sizes}


def _derive_search_grid(teacher: ModelConfig, capabilities: TaskCapabilities) -> dict[str, Any]:
    """Return the `layers` and `hidden` of a search task's supernet. It has few widths, since each is a forward pass."""
    supernet = derive_default_grid(teacher, "ofa")
    largest_subnet_width = supernet["hidden"][0]
    if capabilities.has_candidate_lists:  # Matching a query against a passage needs depth.
        return {"layers": supernet["layers"], "hidden": [largest_subnet_width]}
    # An embedder's width bounds the rank of its vectors, so it is wide and shallow.
    single_student = derive_default_grid(teacher, "minilm")
    depth = min(teacher.num_layers, max(MIN_EMBEDDER_DEPTH, single_student["layers"][0] // 2))
    depths = [depth, min(depth, MIN_EMBEDDER_DEPTH)]
    return {"layers": depths, "hidden": [*single_student["hidden"], largest_subnet_width]}


def _supports_transfer_set(params: Params) -> bool:
    return params.task is not None and params.task.supports_transfer_set


def _supports_generated_transfer_set(params: Params) -> bool:
    """Return whether the task generates a text from one text. Its rounds have a transfer set only on request."""
    task = params.task
    if task is None or not task.is_generative or task.has_images or task.mixture:
        return False
    return not any(template.choices for template in task.all_templates)


def _get_requested_rounds(params: Params, teacher: ModelConfig) -> Sequence[DistillationConfig]:
    """Return the `distill` section. Its default supernet learns from the teacher if it trains on a transfer set."""
    if "distill" in params.model_fields_set or not _supports_transfer_set(params):
        return params.distill
    assert params.task
    capabilities = params.task.declared_capabilities
    if capabilities.is_search:  # On documents, a round of MiniLM would cost more than the supernet.
        return [DistillationConfig(method="ofa", **_derive_search_grid(teacher, capabilities))]
    grid = _derive_supernet_grid(teacher, params.task)
    # MiniLM's student is then only the large fallback, which has the slowest steps.
    minilm = DistillationConfig(method="minilm", effort="quick")
    return [minilm, DistillationConfig(method="ofa", learn_from="teacher", **grid)]


def _apply_effort(config: DistillationConfig, params: Params) -> DistillationConfig:
    """Fill in `effort` and `transfer_set`. A round that sets its duration gets neither without a `general_corpus`."""
    updates: dict[str, Any] = {}
    if not config.has_duration and config.effort is None and config.method != "finetune":
        effort = params.resolved_effort
        if effort != "quick" or _supports_transfer_set(params):  # Otherwise it would only change the cache key.
            updates["effort"] = effort
    if config.transfer_set is None and config.method in ("ofa", "kd") and _supports_transfer_set(params):
        is_hand_tuned = config.has_duration and not params.general_corpus
        if config.losses.logits and not is_hand_tuned:
            updates["transfer_set"] = True
    return config.model_copy(update=updates)


def _apply_default_optimizer(config: DistillationConfig, launch: LaunchConfig) -> DistillationConfig:
    """Select SOAP for a round with a transfer set, unless its weight matrices are sharded."""
    if config.optimizer or not config.transfer_set or launch.fsdp or launch.tensor_parallel > 1:
        return config
    return config.model_copy(update={"optimizer": "soap"})


def _check_generated_transfer_settings(params: Params) -> None:
    """Raise StillhouseError if a setting is incompatible with the transfer set of a `text2text` task."""
    assert params.task
    template_count = len(params.task.all_templates)
    if template_count > 1:
        raise StillhouseError(
            f"`transfer_set` needs one template, and `task.templates` has {template_count}. "
            "Keep one template, or remove `transfer_set`."
        )
    has_timed_round = any(config.transfer_set and config.minutes for config in params.distill)
    if has_timed_round or params.export.finish.minutes:
        raise StillhouseError(
            "A `text2text` transfer set is generated before training, so `minutes` cannot limit its cost. "
            "Set `steps` or `epochs` instead, in each round with `transfer_set` and in `export.finish`."
        )


def _check_transfer_settings(params: Params) -> None:
    if _supports_transfer_set(params):
        return
    supported_tasks = "classification, regression, tagging, extractive QA, embedding and search tasks"
    if params.general_corpus:
        raise StillhouseError(f"`general_corpus` is for {supported_tasks}. List its files in `corpus` instead.")
    if any(config.losses.hidden for config in params.distill):
        raise StillhouseError(f"`losses.hidden` is for {supported_tasks}. Use `matches` instead.")
    if not any(config.transfer_set for config in params.distill):
        return
    if not _supports_generated_transfer_set(params):
        raise StillhouseError(
            f"`transfer_set` is for {supported_tasks}, and for `text2text` without `choices` or a `mixture`. Remove it."
        )
    _check_generated_transfer_settings(params)


def build_requested_rounds(params: Params, teacher: ModelConfig) -> list[DistillationConfig]:
    """Return the project's rounds as `resolve_rounds` takes them."""
    _check_transfer_settings(params)
    rounds = [_apply_effort(config, params) for config in _get_requested_rounds(params, teacher)]
    rounds = [_apply_default_optimizer(config, params.launch) for config in rounds]
    return [config.scale_default_batch(params.batch_scale) for config in rounds]


def find_next_effort(params: Params) -> str | None:
    """Return the `effort` above the project's, or None if there is none or it would not lengthen the last round."""
    last_round = params.distill[-1]
    efforts = list(CYCLE_LENGTHS_BY_EFFORT)
    higher_efforts = efforts[efforts.index(params.resolved_effort) + 1 :]
    if last_round.has_duration or last_round.effort or not higher_efforts:
        return None
    return higher_efforts[0]
