"""The `stillhouse` command. Stages run through Luigi, for whose command `stillhouse run` is a shorthand."""

import argparse
import datetime
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import pipeline
from pipeline.console.comparison import format_comparison
from pipeline.console.status import format_status, format_unplanned_status
from pipeline.params_loader import Project
from pipeline.planning.model_preparation import ModelNotPreparedError, forbid_model_preparation
from pipeline.planning.plan import Plan
from pipeline.workspace.ownership import check_owner
from pipeline.workspace.releases import ReleaseRegistry, lock_live_release
from stages.config import Column, FileFormat
from stages.core.errors import StillhouseError
from stages.core.process import reduce_garbage_collection, reduce_thread_switch_interval

DEFAULT_PARAMS_FILE = Path("job.yaml")
DEFAULT_TASK = "Export"


def _find_default_params_file() -> str:
    """Return the file that `init` writes if the current directory has one, and otherwise "" for the example."""
    if DEFAULT_PARAMS_FILE.is_file():
        return str(DEFAULT_PARAMS_FILE)
    return ""


def build_luigi_command(arguments: list[str]) -> list[str]:
    """Return the command for `stillhouse run`, whose `arguments` are an optional task and then Luigi's options.

    Raises:
        argparse.ArgumentTypeError: If `arguments` names an unknown task.
    """
    task_name = DEFAULT_TASK
    options = arguments
    if arguments and not arguments[0].startswith("-"):
        task_name, *options = arguments
    if task_name not in pipeline.__all__:
        raise argparse.ArgumentTypeError(
            f"There is no task `{task_name}`. Use one of {', '.join(pipeline.__all__)}, and name a file with --params."
        )
    # A `--params` among `options` takes precedence. `-P` keeps the current directory off the module search path.
    luigi_arguments = ["--module", "pipeline", task_name, f"--params={_find_default_params_file()}", *options]
    return [sys.executable, "-P", "-m", "luigi", *luigi_arguments]


def _run_luigi(options: argparse.Namespace) -> None:
    try:
        command = build_luigi_command(options.luigi_arguments)
    except argparse.ArgumentTypeError as error:
        options.parser.error(str(error))
    os.execv(command[0], command)


def _run_compare(options: argparse.Namespace) -> None:
    print(format_comparison(options.runs))


def _run_init(options: argparse.Namespace) -> None:
    # Deferred: they import the launchers and the data readers.
    from pipeline.estimation.new_project import describe_new_project
    from pipeline.launchers.resources import get_gpu_inventory
    from stages.commands.init import write_params_file

    has_gpu = bool(get_gpu_inventory().gpus)
    print(write_params_file(options.train, options.output, options, describe_new_project, has_gpu))


def _run_predict(options: argparse.Namespace) -> None:
    reduce_garbage_collection()
    reduce_thread_switch_interval()
    # Deferred: it imports numpy and the model runtimes.
    from stages.commands.predict import Predictor, ProbabilityRequest, write_predictions
    from stages.commands.predict_input import STANDARD_INPUT, has_columns
    from stages.commands.predict_output import PredictionOutput

    columns = {}
    if options.text:
        columns["text"] = options.text
    if options.image is not None:
        columns["image"] = options.image
    if columns and not has_columns(Path(options.file), options.format):
        options.parser.error("--text and --image name columns. Pass a file that has columns, or its --format.")
    if options.text and len(options.text) > 2:
        options.parser.error("pass --text once, or twice for a pair.")
    path = Path(options.file)
    if options.file == "-":
        if options.format not in (None, "text", "jsonl"):
            raise StillhouseError("Standard input is read as `text` or `jsonl`. Pass other formats as a file.")
        path = STANDARD_INPUT
    output = PredictionOutput.from_options(options.output, options.output_format)
    if options.kind:
        sys.path.append(".")  # The module that `--kind` names may be in the current directory.
    # Like any Unix filter, exit without a traceback on a closed pipe or Ctrl-C.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    write_predictions(
        Predictor(options.model, allowed_kind=options.kind, encodes_documents=options.documents),
        path,
        options.format,
        columns,
        options.task,
        options.images,
        kept_columns=list(dict.fromkeys(options.keep)),
        probabilities=ProbabilityRequest(options.top_k, options.probabilities),
        output=output,
    )


def _run_status(options: argparse.Namespace) -> None:
    try:
        with forbid_model_preparation():
            plan = Plan(options.params, options.workdir, str(options.date), options.set)
    except ModelNotPreparedError as error:
        project = Project(options.params, options.workdir, options.set)
        print(format_unplanned_status(project, reason=str(error)))
    else:
        print(format_status(plan))


def _run_rollback(options: argparse.Namespace) -> None:
    project = Project(options.params, options.workdir, options.set)
    if not project.directory.is_dir():
        raise StillhouseError(f"Nothing has been published in {project.directory}. Check `--params` and `--workdir`.")
    check_owner(project)
    with lock_live_release(project.directory):
        restored_export = ReleaseRegistry(project.directory).roll_back()
    print(f"{project.directory / 'live'} is {restored_export} again.")


def _parse_column(argument: str) -> Column:
    """Return a column index if `argument` is a decimal number, and otherwise a column name."""
    return int(argument) if argument.isdecimal() else argument


def _add_format_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=get_args(FileFormat), help="needed if the file extension does not show it")


def _add_init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "train", type=Path, help="the training file, a directory of class directories, or one in BEIR's layout"
    )
    parser.add_argument("-o", "--output", type=Path, default=DEFAULT_PARAMS_FILE, help="default: job.yaml")
    parser.add_argument("--text", type=_parse_column, action="append", help="the text column; twice for a pair")
    parser.add_argument(
        "--label", type=_parse_column, action="append", help="the label column; repeat it for 0/1 columns"
    )
    parser.add_argument("--set", action="append", help="a task setting, as task.KEY=VALUE; it can be repeated")
    _add_format_argument(parser)


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an export (or `live`), its model.onnx, or a Hugging Face directory")
    parser.add_argument(
        "file", nargs="?", default="-", help="a file in the task's format, or one text per line (default: stdin)"
    )
    parser.add_argument(
        "--text", type=_parse_column, action="append", help="the text column, by name or index; twice for a pair"
    )
    _add_format_argument(parser)
    parser.add_argument("--kind", help="the task class to import, as module:Name; the current directory is searched")
    parser.add_argument("--task", help="for a model trained on a mixture: the task that the rows belong to")
    parser.add_argument("--documents", action="store_true", help="for a retrieval model: encode documents, not queries")
    parser.add_argument("--image", type=_parse_column, help="the image column, by name or index")
    parser.add_argument("--images", type=Path, help="the base directory of image paths (default: that of the file)")
    parser.add_argument(
        "--keep",
        type=_parse_column,
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column to copy to the output, such as an ID; repeat it for several",
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="also list a classifier's K most probable classes")
    parser.add_argument("--probabilities", action="store_true", help="also give the probability of every class")
    parser.add_argument("-o", "--output", type=Path, help="a .jsonl, .csv or .parquet file (default: stdout)")
    parser.add_argument("--output-format", choices=("jsonl", "csv", "parquet"), help="overrides that file's extension")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [TASK] [--params FILE] [--workdir DIRECTORY] [--set ASSIGNMENTS] [other Luigi options]"
    parser.epilog = (
        f"TASK is one of {', '.join(pipeline.__all__)} (default: {DEFAULT_TASK}). The default of --params is "
        f"{DEFAULT_PARAMS_FILE} if it exists, and otherwise the built-in example."
    )


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="an export, an evaluation, a project's directory or its params file",
    )


def _add_project_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--params", default=_find_default_params_file(), help="default: job.yaml if it exists, or the built-in example"
    )
    parser.add_argument("--workdir", default="", help="overrides the file's `workdir`")
    parser.add_argument("--set", default="", help="overrides for the file's settings, as passed to the run")


def _add_status_arguments(parser: argparse.ArgumentParser) -> None:
    _add_project_arguments(parser)
    today = datetime.date.today()
    parser.add_argument("--date", type=datetime.date.fromisoformat, default=today, help="the value of {date} in paths")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser for every subcommand. The parsed options' `run_command` is the function that executes it."""
    parser = argparse.ArgumentParser("stillhouse")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('stillhouse')}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, description, add_arguments, run_command in (
        ("init", "write a commented params file for a data set", _add_init_arguments, _run_init),
        ("run", "run `luigi --module pipeline TASK`", _add_run_arguments, _run_luigi),
        ("compare", "tabulate runs' differing settings and results", _add_compare_arguments, _run_compare),
        ("predict", "write a prediction for each input row, in order", _add_predict_arguments, _run_predict),
        ("status", "show each step's state", _add_status_arguments, _run_status),
        ("rollback", "restore the previous release", _add_project_arguments, _run_rollback),
    ):
        subparser = subparsers.add_parser(name, help=description, description=description)
        add_arguments(subparser)
        subparser.set_defaults(run_command=run_command, parser=subparser)
    return parser


def main() -> None:
    """Run the subcommand in `sys.argv`. A usage error exits with code 2, and another expected error with code 1."""
    parser = build_parser()
    options, unknown_arguments = parser.parse_known_args()
    if unknown_arguments and options.command != "run":
        options.parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    options.luigi_arguments = unknown_arguments
    try:
        options.run_command(options)
    except (StillhouseError, OSError) as error:
        sys.exit(str(error))
