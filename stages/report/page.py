"""Writing report.json, report.html and the model card."""

import json
import re
from pathlib import Path
from typing import cast

import jinja2
from markupsafe import Markup, escape

from stages.config import ModelShape
from stages.core.io import JsonDict, read_record, write_record
from stages.core.number_format import format_latency, format_score, format_size, format_speedup, get_speed_reference
from stages.core.process import get_processor_name
from stages.core.specs import EvaluationInputs, ExportSpec
from stages.export.onnx.builder import MIN_ONNXRUNTIME_VERSION
from stages.gate.records import ModelMetrics
from stages.gate.rules import filter_export_violations
from stages.model_config import ModelConfig
from stages.report import plots
from stages.report.records import Report

SHA256_HEX_LENGTH = 64
SETTING_PATTERN = re.compile(r"`([a-z_.]+(?:: [\w.-]+)?)`")  # A key of the params file, with an optional value.


def _render_message(message: str) -> Markup:
    """Escape a console message for HTML, and turn the settings that it has in backticks into code elements."""
    return Markup(SETTING_PATTERN.sub(r"<code>\1</code>", str(escape(message))))


@jinja2.pass_context
def _format_report_score(context: jinja2.runtime.Context, score: float, metric: str) -> str:
    return format_score(metric, score, context.get("task_kind"))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=jinja2.select_autoescape(["html.jinja"]),
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    message=_render_message,
    score=_format_report_score,
    size=format_size,
    latency=format_latency,
    speedup=format_speedup,
)


def read_report(step_directory: Path) -> Report:
    """Read the report.json of a completed measure, evaluate or export step."""
    return cast(Report, read_record(step_directory / "report.json"))


def _add_settings(report: Report, spec: EvaluationInputs) -> Report:
    """Return a copy of `report` with `metrics`, `goal` and `serving`."""
    serving = spec.serving.model_dump()
    serving["processor"] = get_processor_name()
    students_processor = report["serving"]["processor"]
    if not isinstance(spec, ExportSpec):  # The evaluate step times nothing itself.
        serving["processor"] = students_processor
    elif students_processor != serving["processor"]:  # Export keeps the subnets' latencies from another type of node.
        serving["students_processor"] = students_processor
    report = report.copy()
    report.setdefault("metrics", {"dev": report["metric"]})
    report["goal"] = spec.goal.model_dump(exclude_none=True)
    report["serving"] = serving
    return report


def _build_shape_grid(students: dict[str, ModelMetrics]) -> JsonDict:
    """Return the template variables of the table of depths by widths: `grid`, `depths` and `widths`."""
    # A name with a hyphen belongs to a student of an earlier round.
    shapes = sorted(ModelShape.from_string(name) for name in students if "-" not in name)
    depth_labels = {(shape.num_layers, shape.num_decoder_layers): shape.depth_label for shape in shapes}
    return {
        "grid": {(shape.depth_label, shape.hidden_size): students[str(shape)] for shape in shapes},
        "depths": [depth_labels[depth] for depth in sorted(depth_labels)],
        "widths": sorted({shape.hidden_size for shape in shapes}),
    }


def _plot_curves(report: Report, spec: EvaluationInputs, step_results: dict[str, JsonDict]) -> str:
    """Return the SVG of the steps that trained, other than baselines, or an empty string if there are none."""
    curves_by_step = {}
    for name, result in step_results.items():
        if result.get("steps") and name not in report.get("baselines", {}):
            curves_by_step[name] = read_record(spec.steps[name].path / "curves.json")["points"]
    if not curves_by_step:
        return ""
    return plots.plot_training_curves(curves_by_step, report["metric"], report.get("task_kind"))


def write_report(output_directory: Path, report: Report, spec: EvaluationInputs) -> None:
    """Write report.html and report.json to `output_directory`."""
    report = _add_settings(report, spec)
    step_results = {name: read_record(step.path / "result.json") for name, step in spec.steps.items()}
    teacher_config = ModelConfig.from_directory(spec.steps["teacher"].path / "model")
    page = _TEMPLATES.get_template("page.html.jinja").render(
        report,
        title=spec.title,
        speed_reference=get_speed_reference(report),
        step_results=step_results,
        is_teacher_traced=not teacher_config.is_native,
        frontier_svg=plots.plot_pareto_frontier(report),
        curves_svg=_plot_curves(report, spec, step_results),
        **_build_shape_grid(report["students"]),
    )
    (output_directory / "report.html").write_text(page, encoding="utf-8")
    write_record(output_directory / "report.json", dict(report))


def _format_input_name(path: Path) -> str:
    """Return a file's name, or a hub model's `repository@revision`. A card is shared, so it shows no directories."""
    if path.parent.name != "snapshots":
        return path.name
    # The hub cache's layout is models--{owner}--{name}/snapshots/{revision}.
    repository = path.parent.parent.name.removeprefix("models--").replace("--", "/")
    return f"{repository}@{path.name}"


def write_model_card(path: Path, report: Report, spec: ExportSpec) -> None:
    """Write the Markdown model card, with the export's scores, its steps' keys and its inputs' digests."""
    inputs = {}
    for role, artifact in spec.inputs.items():
        inputs[role] = {"name": _format_input_name(artifact.path), "sha256": artifact.digest[:SHA256_HEX_LENGTH]}
    step_keys = {name: step.path.name for name, step in spec.steps.items()}
    if spec.earlier:
        step_keys["warm start"] = spec.earlier.path.name
    card = _TEMPLATES.get_template("card.md.jinja").render(
        _add_settings(report, spec),
        step_keys=step_keys,
        inputs_json=json.dumps(inputs, indent=1, ensure_ascii=False),
        is_vocabulary_trimmed=spec.packing.trim_vocabulary,
        is_rejected_by_export=bool(filter_export_violations(spec.goal, report.get("violations", []))),
        has_hub_graphs=path.with_name("onnx").is_dir(),
        min_runtime_version=MIN_ONNXRUNTIME_VERSION,
    )
    path.write_text(card + "\n", encoding="utf-8")
