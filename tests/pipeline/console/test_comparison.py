"""The settings that `stillhouse compare` reads from stored specs."""

import pytest

from pipeline.console.comparison import format_comparison
from stages.core.io import write_record


def write_evaluation(steps_directory, key, step_specs):
    """Write an `evaluate` step, and the dependencies that `step_specs` maps from step name to serialized spec."""
    step_refs = {name: {"path": f"{name}-{key}"} for name in step_specs}
    for name, spec in (step_specs | {"evaluate": {"steps": step_refs}}).items():
        directory = steps_directory / f"{name}-{key}"
        directory.mkdir()
        write_record(directory / "settings.json", {"job": spec})
        write_record(directory / "result.json", {"seconds": 1})
    evaluate_directory = steps_directory / f"evaluate-{key}"
    write_record(evaluate_directory / "report.json", {"teacher": {}, "chosen": None, "metrics": {}})
    return evaluate_directory


@pytest.mark.parametrize("option_name", ["digest", "path", "head_labels"])
def test_compare_lists_a_differing_plugin_option(tmp_path, option_name):
    runs = []
    for value in ("old", "new"):
        shard_spec = {"task": {"options": {option_name: value}}}
        runs.append(write_evaluation(tmp_path, value, {"shard-task": shard_spec}))
    first_row = format_comparison(runs).splitlines()[1]
    assert first_row.split() == [f"task.options.{option_name}", "old", "new"]


def test_compare_ignores_the_max_length_of_an_embedder(tmp_path):
    runs = []
    for max_length in (64, 128):
        step_specs = {"index": {"max_length": 256}, "shard-task": {"max_length": max_length}}
        runs.append(write_evaluation(tmp_path, max_length, step_specs))
    first_row = format_comparison(runs).splitlines()[1]
    assert first_row.split() == ["max_length", "64", "128"]
