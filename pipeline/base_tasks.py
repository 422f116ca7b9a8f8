"""What the Luigi tasks have in common: parameters, lazy planning, the output target, locking and summaries."""

import datetime
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import luigi
from luigi.cmdline_parser import CmdlineParser
from luigi.task import flatten
from typing_extensions import override

from pipeline.build import get_current_build
from pipeline.launchers.luigi_workers import (
    bind_to_parent_process,
    forward_signals_to_children,
    has_multiple_luigi_workers,
)
from pipeline.luigi_config import is_command_line_module
from pipeline.params_loader import Project
from pipeline.planning.plan import Plan
from pipeline.workspace.ownership import claim_project_directory
from pipeline.workspace.privacy import restrict_workdir
from pipeline.workspace.steps import print_message, translate_os_errors
from stages.core.errors import StillhouseError

TASK_NAMESPACE = "stillhouse"

DynamicDependencies = Generator[list[luigi.Task], Any, None]


class StepTarget(luigi.LocalTarget):
    """A task's output directory. `exists` calls `is_complete`, since an unfinished step also has a directory."""

    def __init__(self, directory: Path, is_complete: Callable[[], bool]) -> None:
        super().__init__(str(directory))
        self._is_complete = is_complete

    @override
    def exists(self) -> bool:
        return self._is_complete()


class NamespacedTask(luigi.Task):
    """A task whose name cannot collide with a user's: `stillhouse.Evaluate`, except under `--module pipeline`."""

    @classmethod
    def get_task_namespace(cls) -> str:
        """Return the namespace. Setting `task_namespace` instead would pass it on to users' subclasses."""
        if cls.__module__.startswith("pipeline.") and not is_command_line_module():
            return TASK_NAMESPACE
        return super().get_task_namespace()


class WorkdirTask(NamespacedTask):
    """A task with the parameters that locate a project."""

    params = luigi.Parameter("", description="The params file. The default is the built-in example.")
    workdir = luigi.Parameter("", description="The directory for steps and links. Overrides the file's `workdir`.")
    set = luigi.Parameter("", description="Overrides for the file's settings: 'teacher.lr=1e-4 distill[2].epochs=3'.")

    def load_project(self) -> Project:
        """Read the params file, and none of the inputs that it names."""
        return Project(self.params, self.workdir, self.set)


class ProjectTask(WorkdirTask):
    """A task that is derived from the project's plan.

    Planning reads the input files, so it is deferred until `requires_upstream` is complete. Subclasses implement the
    methods that take a `plan`, and this class adapts them to Luigi's interface.
    """

    date = luigi.DateParameter(datetime.date.today(), description="The value of {date} in input paths.")

    _scheduled_dependencies: list[luigi.Task] | None = None

    def requires_upstream(self) -> Any:
        """Return the tasks that produce the project's input files, in any form that `requires` may return.

        Override this in a subclass. No input is read until these tasks are complete.
        """
        return []

    def get_link_name(self) -> str:
        """Return the name of the symlink in the project's directory that points to the complete task's output."""
        raise NotImplementedError

    def get_output_directory(self, plan: Plan) -> Path:
        """Return the path of the task's target."""
        return plan.directory / self.get_link_name()

    def get_dependencies(self, plan: Plan) -> list[luigi.Task]:
        """Return the tasks of the steps that must be complete before `execute`."""
        raise NotImplementedError

    def is_complete(self, plan: Plan) -> bool:
        """Return True if `execute` has nothing to do. This must neither print nor lock."""
        raise NotImplementedError

    def execute(self, plan: Plan) -> DynamicDependencies:
        """Do the task's work. Luigi calls this again from the start after it has run the tasks that were yielded."""
        raise NotImplementedError

    def format_summary(self, plan: Plan) -> str:
        """Return the result to print if the command line names this task."""
        return f"The output is in {self.get_output_directory(plan)}"

    def maintain_workdir(self, plan: Plan) -> None:
        """Restrict the workdir's permissions. This is called even if the task was already complete."""
        restrict_workdir(plan)

    def get_plan(self) -> Plan:
        """Return the current build's plan, or a new one outside a build.

        Raises:
            StillhouseError: If the params file, an input or a parameter of this task is invalid.
        """
        return get_current_build().get_plan(Plan, self.params, self.workdir, str(self.date), self.set)

    def lock_project(self, project: Project) -> None:
        """Take the project's lock for the rest of the build, and record which params file owns its directory."""
        get_current_build().lock_project(project.directory)
        with translate_os_errors(project.workdir):
            claim_project_directory(project)

    def _is_upstream_complete(self) -> bool:
        return all(task.complete() for task in flatten(self.requires_upstream()))

    def _find_plan(self) -> Plan | None:
        """Return None if planning must wait for the upstream tasks, or if it fails. `deps` reports the failure."""
        if not self._is_upstream_complete():
            return None
        try:
            return self.get_plan()
        except StillhouseError:
            return None

    @override
    def complete(self) -> bool:
        plan = self._find_plan()
        return plan is not None and self.is_complete(plan)

    def output(self) -> StepTarget:
        """Return a target for the output directory or, if there is no plan yet, for its future symlink."""
        plan = self._find_plan()
        if plan is None:
            return StepTarget(self.load_project().directory / self.get_link_name(), self.complete)
        return StepTarget(self.get_output_directory(plan), self.complete)

    def requires(self) -> Any:
        """Return the upstream tasks if there are any. The plan's dependencies are then yielded by `run`."""
        upstream = self.requires_upstream()
        if flatten(upstream):
            return upstream
        return self.get_dependencies(self.get_plan())

    def deps(self) -> list[luigi.Task]:
        """Validate and lock the project, and return the flattened requirements.

        Luigi calls this only for an incomplete task, and before it forks, so that the forked tasks share one lock.
        An exception here is a scheduling error, which has exit code 2.
        """
        project = self.get_plan() if self._is_upstream_complete() else self.load_project()
        if get_current_build().is_running():
            if has_multiple_luigi_workers():
                forward_signals_to_children()
            with suppress(StillhouseError):  # `run` raises it again, as a task failure.
                self.lock_project(project)
        self._scheduled_dependencies = flatten(self.requires())
        return self._scheduled_dependencies

    def _requires(self) -> list[luigi.Task]:
        """Return the cached result of `deps`, so that Luigi's execution summary does not plan again after the build."""
        if self._scheduled_dependencies is None:
            return flatten(self.requires())
        return self._scheduled_dependencies

    @override
    def run(self) -> DynamicDependencies:
        bind_to_parent_process()
        plan = self.get_plan()
        self.lock_project(plan)
        if flatten(self.requires_upstream()):
            yield self.get_dependencies(plan)
        yield from self.execute(plan)


@ProjectTask.event_handler(luigi.Event.DEPENDENCY_PRESENT)
@ProjectTask.event_handler(luigi.Event.SUCCESS)
def _handle_task_completion(task: ProjectTask) -> None:
    """Maintain the workdir and print the summary of the command line's task, whether or not it had work to do."""
    plan = task.get_plan()
    task.maintain_workdir(plan)
    parser = CmdlineParser.get_instance()
    if parser is not None and parser.get_task_obj() == task:
        print_message(task.format_summary(plan))
