"""The manual agrees with the code, and its links resolve."""

import re

import pytest
import yaml

from docs.generate_params import PAGE_PATH, format_page
from stages.config import Params
from tests.helpers.paths import REPOSITORY_ROOT

PAGE_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")])


def format_page_id(page_path):
    return str(page_path.relative_to(REPOSITORY_ROOT))


def read_prose(page_path):
    """Return the text of a page without its fenced code blocks."""
    return re.sub(r"```.*?```", "", page_path.read_text(), flags=re.DOTALL)


def list_heading_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", read_prose(page_path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page_path):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", read_prose(page_path)):
        file_name, _, anchor = link.partition("#")
        target_path = page_path.parent / (file_name or page_path.name)
        if not target_path.exists() or (anchor and anchor not in list_heading_anchors(target_path)):
            broken_links.append(link)
    return broken_links


def complete_settings(example):
    """Return a whole params file for `example`, which may be a few top-level keys or a list of rounds."""
    if isinstance(example, list):
        example = {"distill": example}
    task = {"train": "train.csv"}
    if "annotator" in example:
        task["classes"] = ["a", "b"]
    settings = {"task": task} | example
    if "classes" in settings["task"]:
        settings.setdefault("annotator", {"model": "model"})
    return settings


def test_missing_files_and_anchors_are_broken_links(tmp_path):
    page_path = tmp_path / "page.md"
    page_path.write_text("# A `b.c`\n[1](#a-bc) [2](page.md) [3](other.md) [4](#comment)\n```\n# comment\n```\n")
    assert find_broken_links(page_path) == ["other.md", "#comment"]


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=format_page_id)
def test_every_relative_link_resolves(page_path):
    assert find_broken_links(page_path) == []


def test_params_page_is_current():
    assert PAGE_PATH.read_text() == format_page(), "Run `python -m docs.generate_params`."


def test_params_page_has_every_description():
    page = PAGE_PATH.read_text()
    schema = Params.model_json_schema()
    for section in [schema, *schema["$defs"].values()]:
        for name, field in section["properties"].items():
            description = re.escape(field["description"])
            assert re.search(rf"^\| `{name}` \|.* \| {description}", page, re.MULTILINE), name


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=format_page_id)
def test_yaml_examples_are_valid_params(page_path):
    for example in re.findall(r"```yaml\n(.*?)```", page_path.read_text(), re.DOTALL):
        Params.model_validate(complete_settings(yaml.safe_load(example)))
