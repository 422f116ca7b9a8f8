"""The output of `stillhouse compare`: one table with a column for each run."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.console.params_keys import find_params_key
from pipeline.console.summary import format_table
from pipeline.params_loader import Project
from pipeline.planning.step_names import EMBEDDER_STEP_NAMES
from pipeline.workspace.integrity import read_json_or_empty
from pipeline.workspace.steps import STEP_DIRECTORY_PATTERN, has_result_file
from pipeline.workspace.stored_specs import PLUGIN_OPTIONS_SUFFIX, is_serialized_artifact, read_stored_spec
from stages.config import CACHE_KEY_EXCLUDED_FIELDS, Params
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict, read_record
from stages.core.number_format import format_latency, format_score, format_size, format_speedup, get_speed_reference

DIGEST_PREFIX_LENGTH = 8
MAX_CELL_LENGTH = 48
MISSING_CELL = "-"
UNKNOWN_CELL = "?"
# Planning derives `head_labels` and `head_is_fixed`, which are not keys of the params file.
IGNORED_SPEC_FIELDS = CACHE_KEY_EXCLUDED_FIELDS | {"head_labels", "head_is_fixed"}


class _Run(NamedTuple):
    """A finished evaluation or export.

    Attributes:
        settings: The text of each setting's value, by params key.
        results: The text of each result, by the title of its row.
        is_complete: False if the records of a dependency are missing, as after Clean.
    """

    settings: dict[str, str]
    results: dict[str, str]
    is_complete: bool


def _resolve_report_step(path: Path) -> Path:
    """Return the directory of the export or evaluate step that `path` names."""
    directory = path
    if path.is_file():
        directory = Project(str(path), "").directory
    for candidate in (directory, directory / "export", directory / "evaluate"):
        if has_result_file(candidate) and "teacher" in read_json_or_empty(candidate / "report.json"):
            return candidate.resolve()
    raise StillhouseError(
        f"{directory} has no finished export or evaluation. Name one, such as runs/job/export, or run Evaluate first."
    )


def _describe_artifact(artifact: JsonDict) -> str:
    """Return the file or hub model name, any split and slice, and a digest prefix: `train.csv[:90%] 1a2b3c4d`."""
    path = Path(artifact["path"])
    name = path.name
    if path.parent.name == "snapshots":  # The hub cache's layout is models--{owner}--{name}/snapshots/{revision}.
        name = path.parent.parent.name.rpartition("--")[2]
    if artifact.get("split"):
        name += f" {artifact['split']}"
    if artifact.get("part"):
        name += f"[{artifact['part']}]"
    return f"{name} {artifact['digest'][:DIGEST_PREFIX_LENGTH]}"


def _flatten_settings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each value in `value` that is set and can affect a result."""
    if is_serialized_artifact(value):
        yield key, _describe_artifact(value)
    elif isinstance(value, dict):
        for field, field_value in value.items():
            if key.endswith(PLUGIN_OPTIONS_SUFFIX) or field not in IGNORED_SPEC_FIELDS:
                yield from _flatten_settings(field_value, f"{key}.{field}")
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for number, item in enumerate(value, 1):
            yield from _flatten_settings(item, f"{key}[{number}]")
    elif isinstance(value, str) and value.isprintable():
        yield key, value
    elif value is not None and value != []:
        yield key, json.dumps(value)


def _is_step_reference(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return any(map(STEP_DIRECTORY_PATTERN.fullmatch, Path(value.get("path", "")).parts))


def _get_section_name(params_key: str) -> str:
    """Return the top-level key, such as `distill` for `distill[2].hidden`."""
    return re.split(r"[.\[]", params_key)[0]


def _collect_step_settings(step_name: str, spec: JsonDict) -> dict[str, str]:
    """Return the values of a serialized spec that come from the params file, by their key in it."""
    settings: dict[str, str] = {}
    for field, value in spec.items():
        if field != "model" and _is_step_reference(value):  # `teacher.model` may be another project's output.
            continue
        for spec_key, text in _flatten_settings(value, field):
            params_key = find_params_key(step_name, spec_key)
            if params_key and _get_section_name(params_key) in Params.model_fields:
                # `start` and `round.init` have the same params key. Keep `start`, which is first and names the model.
                settings.setdefault(params_key, text)
    return settings


def _collect_results(report: JsonDict, task_kind: str | None) -> dict[str, str]:
    """Return the scores, size and latency of the export, or else of the selected model, and the teacher's scores."""
    model = report.get("export")
    chosen = report["chosen"]
    if model is None and chosen:
        model = report["students"].get(chosen["name"], report["teacher"])
        if chosen["precision"] == "int8":
            model = model["int8"]

    results = {"model": "none selected"}
    if model:
        results["model"] = f"{model['name']} {model['precision']}"
    models_by_title_prefix = {"": model or {}, "teacher ": report["teacher"]}
    for prefix, scored_model in models_by_title_prefix.items():
        for split, metric in report["metrics"].items():
            if split in scored_model:
                results[f"{prefix}{split} {metric}"] = format_score(metric, scored_model[split][metric], task_kind)
    if model:
        results["size"] = format_size(model)
        results["latency"] = format_latency(model)
        results["speed-up"] = format_speedup(model, get_speed_reference(report))
    return results


def _load_run(path: Path) -> _Run:
    directory = _resolve_report_step(path)
    report_spec = read_record(directory / "settings.json")["job"]
    settings: dict[str, str] = {}
    training_seconds = 0.0
    is_complete = True
    for step_name, step_ref in report_spec["steps"].items():
        step_directory = directory.with_name(Path(step_ref["path"]).name)  # The workdir may have been moved.
        spec = read_stored_spec(step_directory)
        result = read_json_or_empty(step_directory / "result.json")
        if not spec or not result:
            is_complete = False
        # An embedder's step has its own `max_length`, and may have the `task` of another project that shares it.
        if step_name not in EMBEDDER_STEP_NAMES:
            # Earlier steps take precedence, so `max_length` comes from `shard-task` and not from `shard-corpus`.
            settings = _collect_step_settings(step_name, spec) | settings
        if "train_seconds" in result:
            training_seconds += result["seconds"]
    settings |= _collect_step_settings("export", report_spec)

    task_kind = settings.get("task.base") or settings.get("task.kind")
    results = _collect_results(read_record(directory / "report.json"), task_kind)
    results["training time"] = f"{training_seconds:,.0f} s" if is_complete else UNKNOWN_CELL
    return _Run(settings, results, is_complete)


def _shorten_cell(text: str) -> str:
    if len(text) <= MAX_CELL_LENGTH:
        return text
    return f"{text[: MAX_CELL_LENGTH // 2]}...{text[-MAX_CELL_LENGTH // 2 :]}"


def _build_setting_rows(runs: Sequence[_Run]) -> list[list[str]]:
    """Return a row for each setting whose known values differ."""
    keys = {key for run in runs for key in run.settings}
    rows = []
    for key in sorted(keys):
        cells = [run.settings.get(key, MISSING_CELL if run.is_complete else UNKNOWN_CELL) for run in runs]
        if len(set(cells) - {UNKNOWN_CELL}) > 1:
            rows.append([key, *map(_shorten_cell, cells)])
    return rows


def _build_result_rows(runs: Sequence[_Run]) -> list[list[str]]:
    titles: dict[str, None] = {}  # An ordered set.
    for run in sorted(runs, key=lambda run: -len(run.results)):  # The most complete run determines the order.
        titles |= dict.fromkeys(run.results)
    return [[title, *(run.results.get(title, MISSING_CELL) for run in runs)] for title in titles]


def format_comparison(paths: Sequence[Path]) -> str:
    """Return a table of the settings that differ between the runs at `paths`, followed by their results.

    Raises:
        StillhouseError: If a path is not an export, an evaluation, a project's directory or a params file.
    """
    runs = [_load_run(path) for path in paths]
    rows = [["", *map(str, paths)], *_build_setting_rows(runs), *_build_result_rows(runs)]
    table = format_table(rows)
    if all(run.is_complete for run in runs):
        return table
    return f"{table}\n\n{UNKNOWN_CELL}: the step that recorded it has been removed, or this account cannot read it."
