"""`stillhouse init`: infer a task from a labelled file, and write a commented params file for it."""

import argparse
import json
import os
import re
import shlex
import string
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from stages.commands.column_inference import format_column_names
from stages.commands.search_check import estimate_training_size, read_search_collection
from stages.commands.search_inference import SearchData, infer_search_data
from stages.commands.task_check import TaskCheckResult, check_task
from stages.commands.task_inference import SPLIT_FILE_ALIASES, ColumnChoices, infer_task_settings
from stages.config import Column, Params, TeacherConfig
from stages.config.base import ensure_sequence
from stages.config.teacher import DEFAULT_RERANKING_TEACHER
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.tasks.dev_split import DEV_FRACTION
from stages.tasks.search_collection import SearchCollection

T5_TEACHER = "google-t5/t5-small"
BYTE_LEVEL_TEACHER = "facebook/bart-base"
# The characters that T5's tokenizer can generate. Other targets need a byte-level tokenizer.
T5_CHARACTERS = frozenset(
    string.ascii_letters
    + string.digits
    + string.whitespace
    + "!\"#$%&'()*+,-./:;=>?@[]_|£€°®«»–—‘’“”„•…ÉÎÜßàáâäçèéêîóôöùûüăşţșț"
)
SETTING_COMMENTS = {
    "text": "A column's name or index. A list of two makes a pair.",
    "input": "A column's name, or a Jinja template.",
}
PARAMS_TEMPLATE = """\
# Run it with: {command}
# Paths are relative to this file. docs/params.md lists every setting.
{estimate}\
workdir: runs
# effort: {effort}  # quick, standard or thorough: up to 1, 5 or 25 times the training. A solved task stops early.
{batch_scale}\
# max_length: 128  # In tokens. By default it covers the train and dev rows, up to the teacher's limit.
task:
  kind: {kind}  # docs/tasks.md lists the kinds.
  train: {train}  # {row_count:,} rows.
  {dev}  # Models are selected on dev. Without this file, 10% of train is held out.
  {test}  # Reported, and never used for selection.
{other_settings}\
# corpus: [logs/*.txt]  # Unlabelled in-domain text, one text per line. The teacher labels it.
{general_corpus}\
teacher:
  model: {model}  # A hub name or a directory. This model is for English.
  train: true  # false uses an already fine-tuned model unchanged.
goal: {{max_drop: 1.0}}  # The fastest model safely within these points. Also min_speedup, max_latency_ms, max_size_mb.
serving: {{batch_size: 1, threads: 1}}  # The shape at which latency is measured.
"""
SEARCH_PARAMS_TEMPLATE = """\
# Run it with: {command}
# Paths are relative to this file. docs/search.md explains search tasks, and docs/params.md lists every setting.
{estimate}\
workdir: runs
# effort: {effort}  # quick, standard or thorough: up to 1, 5 or 25 times the training. A solved task stops early.
# max_length: 128  # In tokens. By default it is the teacher's own limit.
task:
  kind: {kind}  # retrieval distils an embedder, and reranking a cross-encoder.
{files}\
{other_settings}\
teacher:
  model: {model}  # A hub name or a directory. This model is for English. It is not trained.
goal: {{max_drop: 1.0}}  # The fastest model safely within these points. Also min_speedup, max_latency_ms, max_size_mb.
serving: {{batch_size: 1, threads: 1}}  # The shape at which latency is measured.
"""
SEARCH_FILE_COMMENTS = {
    "documents": "The texts that are searched.",
    "queries": "The queries that the other files name by ID, or a query log.",
    "candidates": "The first stage's ranking.",
    "train": "Its queries are trained on, but never its scores. Without `dev`, some are held out.",
    "dev": "Models are selected on dev.",
    "test": "Reported, and never used for selection.",
}
RETRIEVAL_COMMENTS = """\
  # index: student  # Judge a student that encodes the documents too. By default it searches the teacher's index.
  # prompts: {query: "query: ", document: "passage: "}  # For a teacher that does not store its prompts, such as e5.
"""
GENERAL_CORPUS_COMMENT = "# general_corpus: [wiki/*.jsonl.gz]  # Out-of-domain text, such as Wikipedia.\n"
BATCH_SCALE_SETTING = "batch_scale: {}  # Larger default batches and learning rates, for this machine's GPU.\n"
COMMENT_WIDTH = 120
GPU_BATCH_SCALES = (2, 4, 8)
MIN_ROWS_PER_BATCH_SCALE = 10_000  # An epoch keeps at least 300 steps.
# A setting with its value in an error message, such as `task.offset_unit: utf16`.
_SUGGESTED_SETTING_PATTERN = re.compile(r"`(task\.\w+): ([^`]+)`")

# Maps the params, and the training rows, training tokens and dev tokens, to a sentence about the training time.
TimeEstimator = Callable[[Params, int, float, float], str | None]


def _format_yaml_value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON is valid YAML, whatever characters the value has.


def _format_relative_path(path: Path, params_path: Path) -> str:
    return _format_yaml_value(os.path.relpath(path, params_path.parent))


def _parse_assignments(assignments: Sequence[str]) -> JsonDict:
    """Return the `task` settings of `--set` arguments such as `task.offset_unit=utf16`, whose values are YAML."""
    settings = {}
    for assignment in assignments:
        # Match `task.KEY=VALUE`. The negative lookahead excludes the keys that select the data.
        match = re.fullmatch(r"task\.(?!(?:train|dev|test|dataset|mixture)=)(\w+)=(.+)", assignment, re.DOTALL)
        if not match:
            raise StillhouseError(f"--set {assignment}: write task.KEY=VALUE, for a setting other than the files.")
        try:
            settings[match[1]] = yaml.safe_load(match[2])
        except (yaml.YAMLError, ValueError):  # PyYAML raises ValueError for a date such as 2024-13-01.
            raise StillhouseError(f"--set {assignment}: the value is not valid YAML. Put it in quotes.") from None
    return settings


def _replace_settings_with_flags(message: str) -> str:
    """Rewrite the settings that an error message suggests as the flags of `init`."""

    def format_flag(match: re.Match[str]) -> str:
        if match[1] == "task.format":
            return f"--format {match[2]}"
        return f"--set {shlex.quote(f'{match[1]}={match[2]}')}"

    message = _SUGGESTED_SETTING_PATTERN.sub(format_flag, message)
    message = re.sub(r"`task\.(text|label|format)`", r"--\1", message)
    return message.replace("Set --", "Pass --").replace(" set --", " pass --")


def _find_split_paths(train_path: Path) -> dict[str, Path]:
    """Return `train_path`, and the dev and test files whose names have their split in place of its `train`."""
    paths = {"train": train_path}
    for split, aliases in SPLIT_FILE_ALIASES.items():
        names = [re.sub("train", alias, train_path.name, flags=re.IGNORECASE) for alias in aliases]
        candidates = [train_path.parent / name for name in names if name != train_path.name]
        existing_paths = [path for path in candidates if path.exists() and path.is_dir() == train_path.is_dir()]
        if existing_paths:
            paths[split] = existing_paths[0]
    return paths


def _format_split_setting(split: str, paths: dict[str, Path], result: TaskCheckResult, params_path: Path) -> str:
    """Return the YAML line for `split`, which is commented out unless the split has a usable file."""
    if split not in paths:
        return f"# {split}: {split}.csv"
    line = f"{split}: {_format_relative_path(paths[split], params_path)}"
    if split in result.split_errors:
        return f"# {line}"
    return line


def _format_other_settings(settings: JsonDict) -> str:
    lines = []
    for key, value in settings.items():
        if key == "kind":
            continue
        comment = f"  # {SETTING_COMMENTS[key]}" if key in SETTING_COMMENTS else ""
        lines.append(f"  {key}: {_format_yaml_value(value)}{comment}\n")
    return "".join(lines)


def choose_gpu_batch_scale(row_count: int) -> int:
    """Return the largest of GPU_BATCH_SCALES that leaves enough steps in an epoch of `row_count` rows, or else 1."""
    scales = [scale for scale in GPU_BATCH_SCALES if row_count >= scale * MIN_ROWS_PER_BATCH_SCALE]
    return max(scales, default=1)


def _choose_teacher(result: TaskCheckResult) -> str:
    if not result.target_characters:
        return TeacherConfig().model
    if result.target_characters <= T5_CHARACTERS:
        return T5_TEACHER
    return BYTE_LEVEL_TEACHER


def _estimate_training_time(params: Params, result: TaskCheckResult, estimate_time: TimeEstimator | None) -> str | None:
    if estimate_time is None:
        return None
    row_count = result.row_count - result.held_out_row_count
    token_count = result.token_count * row_count / result.row_count
    return estimate_time(params, row_count, token_count, DEV_FRACTION * token_count)


def _format_comment(text: str | None) -> str:
    lines = textwrap.wrap(text or "", COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ")
    return "".join(f"{line}\n" for line in lines)


def _format_summary(
    settings: JsonDict, result: TaskCheckResult, output: Path, command: str, estimate: str | None
) -> str:
    descriptions = [settings["kind"]]
    if settings.get("multi_label"):
        descriptions = [f"multi-label {settings['kind']}"]
    for key in ("text", "label", "input", "target"):
        if key in settings:
            descriptions.append(f"{key} {format_column_names(ensure_sequence(settings[key]))}")
    lines = [f"Wrote {output}: {', '.join(descriptions)} ({result.row_count:,} rows).", *result.notices]
    for split, message in result.split_errors.items():
        lines.append(f"`task.{split}` is commented out, because Shard would reject it: {message}")
    if estimate:
        lines.append(estimate)
    return "\n".join([*lines, f"Next: {command}"])


def _check_output_location(train: Path, output: Path) -> None:
    if train.is_dir() and output.resolve().is_relative_to(train.resolve()):
        raise StillhouseError(f"{output} and its workdir would be read as data in {train}. Name another with --output.")


def _list_columns(option: Column | list[Column] | None) -> list[Column]:
    return [] if option is None else list(ensure_sequence(option))


def _format_command(output: Path) -> str:
    command = shlex.join(["stillhouse", "run", "Export", "--params", str(output)])
    return " ".join(command.splitlines())  # A line break in the path would end the YAML comment.


def _format_search_summary(collection: SearchCollection, output: Path, estimate: str | None) -> str:
    query_counts = [f"{len(queries):,} {split}" for split, queries in sorted(collection.queries.items())]
    size = f"{collection.document_count:,} documents; {', '.join(query_counts)} queries"
    lines = [f"Wrote {output}: {collection.task.kind} ({size}).", *collection.list_notices()]
    if collection.kind.capabilities.has_document_index:
        lines.append("To distil a cross-encoder on these files instead, pass --set task.kind=reranking.")
    if estimate:
        lines.append(estimate)
    return "\n".join([*lines, f"Next: {_format_command(output)}"])


def _render_search_params(data: SearchData, output: Path, estimate_time: TimeEstimator | None) -> tuple[str, str]:
    """Return the params file's content and the summary for a search task, after reading all of its files."""
    collection = read_search_collection(data)
    is_reranking = collection.kind.capabilities.has_candidate_lists
    model = DEFAULT_RERANKING_TEACHER if is_reranking else TeacherConfig().model
    params = Params.model_validate({"task": data.task_section, "teacher": {"model": model}})
    estimate = None
    if estimate_time:
        estimate = estimate_time(params, *estimate_training_size(collection))
    file_lines = [
        f"  {key}: {_format_relative_path(path, output)}  # {SEARCH_FILE_COMMENTS[key]}\n"
        for key, path in data.paths.items()
    ]
    other_settings = _format_other_settings(data.settings)
    if not is_reranking:
        other_settings += RETRIEVAL_COMMENTS
    content = SEARCH_PARAMS_TEMPLATE.format(
        command=_format_command(output),
        estimate=_format_comment(estimate),
        effort=params.resolved_effort,
        kind=data.settings["kind"],
        files="".join(file_lines),
        other_settings=other_settings,
        model=model,
    )
    return content, _format_search_summary(collection, output, estimate)


def render_params_file(
    train: Path,
    output: Path,
    options: argparse.Namespace,
    estimate_time: TimeEstimator | None = None,
    has_gpu: bool = False,
) -> tuple[str, str]:
    """Infer the task in a training file, and check that Shard can read it.

    Args:
        train: The training file, a directory with a subdirectory for each class, or a directory in BEIR's layout.
        output: The params file's path, which the paths in it are relative to.
        options: The user's `text`, `label` and `format`, of which those that are None are inferred, and optionally
            `set`, the assignments that override the inferred settings.
        estimate_time: Provides the sentence about the training time. Without it there is none.
        has_gpu: Whether to choose `batch_scale` for a GPU.

    Returns:
        The params file's content, and a summary for the terminal.
    """
    overrides = _parse_assignments(vars(options).get("set") or ())
    choices = ColumnChoices(_list_columns(options.text), _list_columns(options.label))
    paths = _find_split_paths(train)
    try:
        search_data = infer_search_data(paths, options.format, choices, overrides)
        if search_data:
            return _render_search_params(search_data, output, estimate_time)
        _check_output_location(train, output)
        settings = infer_task_settings(train, options.format, choices) | overrides
        if not settings.get("multi_label"):
            settings.pop("label_separator", None)
        result = check_task(settings, paths)
    except StillhouseError as error:
        raise StillhouseError(_replace_settings_with_flags(str(error))) from None

    command = _format_command(output)
    model = _choose_teacher(result)
    batch_scale = choose_gpu_batch_scale(result.row_count) if has_gpu else 1
    task = settings | {"train": str(train)}
    params = Params.model_validate({"task": task, "teacher": {"model": model}, "batch_scale": batch_scale})
    assert params.task
    estimate = _estimate_training_time(params, result, estimate_time)
    content = PARAMS_TEMPLATE.format(
        estimate=_format_comment(estimate),
        effort=params.resolved_effort,
        batch_scale=BATCH_SCALE_SETTING.format(batch_scale) if batch_scale > 1 else "",
        general_corpus=GENERAL_CORPUS_COMMENT if params.task.supports_transfer_set else "",
        command=command,
        kind=settings["kind"],
        train=_format_relative_path(train, output),
        row_count=result.row_count,
        dev=_format_split_setting("dev", paths, result, output),
        test=_format_split_setting("test", paths, result, output),
        other_settings=_format_other_settings(settings),
        model=model,
    )
    return content, _format_summary(settings, result, output, command, estimate)


def write_params_file(
    train: Path, output: Path, options: argparse.Namespace, estimate_time: TimeEstimator, has_gpu: bool = False
) -> str:
    """Create `output` from `render_params_file` and return the summary. An existing file is never overwritten."""
    content, summary = render_params_file(train, output, options, estimate_time, has_gpu)
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(content)
    except FileExistsError:
        raise StillhouseError(f"{output} exists already. Name another file with --output.") from None
    return summary
