"""Generate docs/params.md from the schema in `stages.config`: run `python -m docs.generate_params`."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from stages.config import KIND_SCHEMAS, Params, TaskConfig, TrainingConfig

PAGE_PATH = Path(__file__).with_name("params.md")
PAGE_HEADER = """\
<!-- Generated from the field descriptions in stages/config by `python -m docs.generate_params`. -->
# Params

A params file is YAML, and its paths are relative to the file. Only the data is required: a `task`, a `corpus` or both.
A misspelt key is rejected with the nearest valid one. `params/` has examples, and [`--set`](experiments.md) overrides
settings for one command.

```yaml
task: {train: train.csv, test: test.csv, text: text, label: category}
corpus: [logs/*.txt]
teacher: {model: google-bert/bert-base-uncased, epochs: 3}
distill:
  - {method: minilm, layers: 6, hidden: 384}
  - {method: ofa, layers: [4, 3, 2], hidden: [256, 192, 128], minutes: 10}
goal: {max_drop: 1.0}
```

A key with a blank default is optional. A list of strings, columns or sizes may be written as a single value.
"""
TRAINING_TITLE = "Training settings"
INTRODUCTIONS_BY_TITLE = {
    "`task`": "See [task kinds](tasks.md) and [data files](data.md). A key that lists kinds is rejected for others.",
    "`task.generation`": "See [text to text](text2text.md).",
    "`annotator`": "See [annotators](annotators.md). The keys from `api_key_variable` on need an `endpoint`.",
    "`teacher`": "See [teachers](teachers.md).",
    "`distill`": "Each entry is one round. See [methods](methods.md), which has the default sizes and recipes.",
    "`distill.losses`": "Without a task, only `relation` and `matches` apply. `finetune` uses only `labels`.",
    "`goal`": "See [the goal](goal.md).",
    "`export`": "See [the export](export.md) and [the report](report.md).",
    "`publish`": "See [publishing](publishing.md).",
    "`launch`": (
        "See [scale](scale.md). Changing this section reruns no step, with one exception: `fsdp` and `tensor_parallel` "
        "change the default `optimizer` of a round with a transfer set from SOAP to AdamW, and thus its cache key."
    ),
    TRAINING_TITLE: (
        "Set at most one of `epochs`, `steps` and `minutes`. Without one, the [recipe](methods.md) sets the duration.\n"
        "Dev is evaluated four times in each learning rate cycle, and before an encoder student's first step. The "
        "best weights are kept."
    ),
}
TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "str", dict: "mapping"}

SectionTitles = dict[type[BaseModel], str]


def is_config_class(annotation: Any) -> bool:
    """Return True if `annotation` is a section of the schema."""
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def iterate_config_classes(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the sections that `annotation` contains, at any depth of unions and containers."""
    if is_config_class(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from iterate_config_classes(argument)


def collect_sections(config_class: type[BaseModel], key_prefix: str, titles: SectionTitles) -> None:
    """Add each section below `config_class` to `titles`, depth first, under the first key that refers to it."""
    config_class.model_rebuild()  # Resolves the forward reference of `task.mixture`.
    for name, field in config_class.model_fields.items():
        for child_class in iterate_config_classes(field.annotation):
            if child_class not in titles:
                titles[child_class] = f"`{key_prefix}{name}`"
                collect_sections(child_class, f"{key_prefix}{name}.", titles)


def format_link(text: str, title: str) -> str:
    """Return a Markdown link to the heading `title` of this page."""
    anchor = title.lower().replace("`", "").replace(".", "").replace(" ", "-")
    return f"[{text}](#{anchor})"


def format_value(value: Any) -> str:
    """Return `value` as YAML in backticks."""
    if isinstance(value, tuple) and len(value) == 1:
        value = value[0]
    text = json.dumps(value).replace('"', "")
    return f"`{text}`"


def format_type(annotation: Any, titles: SectionTitles) -> str:
    """Describe the values that `annotation` accepts, with a link if they are sections."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if is_config_class(annotation):
        return format_link("section", titles[annotation])
    if origin is Annotated:
        return format_type(arguments[0], titles)
    if origin is Literal:
        return ", ".join(map(format_value, arguments))
    if origin in (Union, UnionType):
        alternatives = [format_type(argument, titles) for argument in arguments if argument is not type(None)]
        return " or ".join(alternatives)
    if origin is tuple:
        return f"list of {format_type(arguments[0], titles)}"
    if origin is dict and is_config_class(arguments[1]):
        return f"mapping to {format_type(arguments[1], titles)}"
    return TYPE_NAMES[origin or annotation]


def format_default(field: FieldInfo) -> str:
    """Return the default of `field`, or an empty string if it is unset, empty or a section."""
    if field.is_required():
        return "required"
    is_section = any(iterate_config_classes(field.annotation))
    if is_section or field.default in (None, ()):
        return ""
    return format_value(field.default)


def format_description(config_class: type[BaseModel], name: str) -> str:
    """Return the description of a field, followed by the task kinds that accept it unless all do."""
    description = config_class.model_fields[name].description or ""
    kinds = [f"`{kind}`" for kind, schema in KIND_SCHEMAS.items() if name in schema.settings]
    if config_class is TaskConfig and kinds:
        return f"{description} Kinds: {', '.join(kinds)}."
    return description


def format_section(config_class: type[BaseModel], titles: SectionTitles) -> str:
    """Return the heading and the table of one section. Inherited training settings are replaced by a link."""
    title = titles[config_class]
    heading_level = "###" if "." in title else "##"
    paragraphs = [f"{heading_level} {title}"]
    if title in INTRODUCTIONS_BY_TITLE:
        paragraphs.append(INTRODUCTIONS_BY_TITLE[title])

    names = list(config_class.model_fields)
    if TrainingConfig in config_class.__bases__:
        paragraphs.append(f"It also takes the {format_link('training settings', TRAINING_TITLE)}.")
        names = list(config_class.__annotations__)

    rows = ["| Key | Type | Default | Description |", "|---|---|---|---|"]
    for name in names:
        field = config_class.model_fields[name]
        type_text = format_type(field.annotation, titles)
        description = format_description(config_class, name)
        rows.append(f"| `{name}` | {type_text} | {format_default(field)} | {description} |")
    return "\n\n".join([*paragraphs, "\n".join(rows)])


def format_page() -> str:
    """Return the text of docs/params.md."""
    titles: SectionTitles = {Params: "Top level", TrainingConfig: TRAINING_TITLE}
    collect_sections(Params, "", titles)
    sections = [format_section(config_class, titles) for config_class in titles]
    return PAGE_HEADER + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(format_page())
