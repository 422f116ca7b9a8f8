"""The Luigi tasks. Each step of the plan is one task, whose requirements are that step's dependencies."""

import shlex
from pathlib import Path
from typing import Any

import luigi
from typing_extensions import override

from pipeline.base_tasks import DynamicDependencies, ProjectTask, WorkdirTask
from pipeline.build import Build, get_current_build
from pipeline.console.summary import format_evaluation_summary, format_export_summary, format_score_summary
from pipeline.params_loader import MAPPING_SUFFIX, Project
from pipeline.planning.plan import Plan
from pipeline.planning.score_plan import ScorePlan
from pipeline.publishing import find_export_violations, is_export_built, publish_export
from pipeline.rejection import create_rejection, describe_unmet_goal, describe_violations
from pipeline.runner import (
    EXPORT_MANAGED_STEP_NAMES,
    has_linked_shards,
    is_step_linked,
    link_shards,
    run_single_step,
    run_standalone_step,
    wait_before_retry,
)
from pipeline.workspace.cleanup import clean_workdir
from pipeline.workspace.export_links import is_export_promoted, promote_export
from pipeline.workspace.releases import ReleaseRegistry
from pipeline.workspace.steps import Step, is_symlink_to
from stages.core.errors import RetryableError, StillhouseError
from stages.core.specs import AnnotateSpec, IndexSpec, MineSpec, ShardSpec
from stages.gate.rules import Violation


def _precedes_shard_links(step: Step) -> bool:
    """Return True if `step` may finish before the project's shards are complete, and so cannot link them."""
    return isinstance(step.spec, AnnotateSpec | ShardSpec | IndexSpec | MineSpec)


class StepTask(ProjectTask):
    """A task that runs one step of the plan: the one that `get_link_name` names."""

    retry_index = 0

    def get_step(self, plan: Plan) -> Step:
        """Return the task's step."""
        name = self.get_link_name()
        if name not in plan.steps:
            # The export steps depend on Evaluate's result, which another process may have written since planning.
            plan.add_export_steps()
        return plan.steps[name]

    def create_step_task(self, plan: Plan, step: Step) -> luigi.Task:
        """Return the task that provides `step`, which is a dependency of this task's step."""
        if step.name == "annotate" and self.retry_index == 0:
            return self.clone(Annotate)
        # A retry needs new task IDs (see `execute`). A shard step cannot require `Shard`, which requires that step.
        if self.retry_index > 0 or self.get_step(plan) in plan.shard_steps:
            return self.clone(RunStep, step_name=step.name, retry_index=self.retry_index)
        if step in plan.shard_steps:
            return self.clone(Shard)
        if step.name == "teacher":
            return self.clone(TrainTeacher)
        if step.name.startswith("distill-"):
            return self.clone(Distill, iteration=int(step.name.removeprefix("distill-")))
        if step.name == "prune":
            return self.clone(Prune)
        if step.name == "evaluate":
            return self.clone(Evaluate, model="")
        return self.clone(RunStep, step_name=step.name, retry_index=0)

    @override
    def get_output_directory(self, plan: Plan) -> Path:
        return self.get_step(plan).directory

    @override
    def get_dependencies(self, plan: Plan) -> list[luigi.Task]:
        tasks = [self.create_step_task(plan, step) for step in self.get_step(plan).dependencies]
        return list(dict.fromkeys(tasks))  # `Shard` provides both shard steps.

    @override
    def is_complete(self, plan: Plan) -> bool:
        step = self.get_step(plan)
        if not is_step_linked(plan, step):
            return False
        return _precedes_shard_links(step) or has_linked_shards(plan)

    @override
    def deps(self) -> list[luigi.Task]:
        dependencies = super().deps()
        notice = get_current_build().get_estimate_notice(self.params, self.workdir, str(self.date), self.set)
        notice.step_names.add(self.get_link_name())
        return dependencies

    @override
    def execute(self, plan: Plan) -> DynamicDependencies:
        step = self.get_step(plan)
        notice = get_current_build().get_estimate_notice(self.params, self.workdir, str(self.date), self.set)
        try:
            notice.print_before_step(plan, step)
            run_single_step(plan, step, self)
        except RetryableError as error:
            retries_left = plan.params.launch.retries - self.retry_index
            if retries_left <= 0:
                raise
            wait_before_retry(step, error, retries_left)
            # The cause may be a corrupt output of a dependency, and Luigi does not reschedule a task that has just
            # finished. With a new `retry_index` the dependencies are new tasks, so Luigi checks them again.
            yield [self.clone(RunStep, step_name=step.name, retry_index=self.retry_index + 1)]
        if not _precedes_shard_links(step):
            link_shards(plan)

    @override
    def format_summary(self, plan: Plan) -> str:
        return f"The model is in {plan.directory / self.get_step(plan).name / 'model'}"


class RunStep(StepTask):
    """Run a step that has no task class of its own, such as `measure` or `finish`, or retry any step."""

    step_name = luigi.Parameter(description="The step's name, as `stillhouse status` shows it.")
    retry_index = luigi.IntParameter(0, description="The number of failed attempts so far.")

    @override
    def get_plan(self) -> Plan:
        plan = super().get_plan()
        if self.step_name not in plan.steps:
            plan.add_export_steps()  # Another process may have run Evaluate since planning.
        if self.step_name not in plan.steps:
            raise StillhouseError(
                f"{plan.params_file} has no step `{self.step_name}`. "
                f"Set `--step-name` to one of {', '.join(plan.steps)}."
            )
        return plan

    @override
    def get_link_name(self) -> str:
        return self.step_name

    @override
    def format_summary(self, plan: Plan) -> str:
        return f"The step is in {self.get_output_directory(plan)}"


class Annotate(StepTask):
    """Compute the annotator's class probabilities for the task's texts. Stored answers are not requested again."""

    @override
    def get_plan(self) -> Plan:
        plan = super().get_plan()
        if plan.params.annotator is None:
            raise StillhouseError(f"{plan.params_file} has no `annotator`. Add one, or run another task.")
        return plan

    @override
    def get_link_name(self) -> str:
        return "annotate"

    @override
    def format_summary(self, plan: Plan) -> str:
        return f"The annotations are in {plan.directory / 'annotate'}"


class Shard(ProjectTask):
    """Tokenize the task's files and the corpus into WebDataset shards."""

    @override
    def get_link_name(self) -> str:
        return "shards"

    def get_output_directory(self, plan: Plan) -> Path:
        """Return the shard step's directory or, with both a task and a corpus, the directory that merges the two."""
        if len(plan.shard_steps) == 1:
            return plan.shard_steps[0].directory
        return super().get_output_directory(plan)

    @override
    def get_dependencies(self, plan: Plan) -> list[luigi.Task]:
        return [self.clone(RunStep, step_name=step.name, retry_index=0) for step in plan.shard_steps]

    @override
    def is_complete(self, plan: Plan) -> bool:
        return all(is_step_linked(plan, step) for step in plan.shard_steps) and has_linked_shards(plan)

    @override
    def execute(self, plan: Plan) -> DynamicDependencies:
        link_shards(plan)
        yield from ()  # `execute` must be a generator, and this task has no dynamic dependencies.

    @override
    def format_summary(self, plan: Plan) -> str:
        return f"The shards are in {plan.directory / 'shards'}"


class TrainTeacher(StepTask):
    """Fine-tune the teacher on the task, or copy it unchanged if `teacher.train` is false."""

    @override
    def get_link_name(self) -> str:
        return "teacher"


class Distill(StepTask):
    """Run one entry of `distill`."""

    iteration = luigi.IntParameter(0, description="The entry of `distill`, from 1. The default is the last.")

    @override
    def get_plan(self) -> Plan:
        plan = super().get_plan()
        round_count = len(plan.rounds)
        if not 0 <= self.iteration <= round_count:
            raise StillhouseError(
                f"{plan.params_file} has {round_count} entries in `distill`. "
                f"Pass an `--iteration` from 1 to {round_count}."
            )
        return plan

    @override
    def get_link_name(self) -> str:
        return f"distill-{self.iteration or self.load_project().params.round_count}"

    @override
    def get_step(self, plan: Plan) -> Step:
        return plan.steps[f"distill-{self.iteration or len(plan.rounds)}"]


class Prune(StepTask):
    """Extract every subnet as a Hugging Face model directory."""

    @override
    def get_link_name(self) -> str:
        return "prune"

    @override
    def format_summary(self, plan: Plan) -> str:
        return f"The models are in {plan.directory / 'prune'}"


class Evaluate(StepTask):
    """Score and time the teacher and every student, or only score the saved model that `--model` names.

    With `--model` the plan is a `ScorePlan`, whose single step leaves the project's directory untouched.
    """

    model = luigi.Parameter("", description="An export, a Hugging Face model directory or a hub name, to score alone.")

    @override
    def get_plan(self) -> Any:
        if not self.model:
            return super().get_plan()
        return get_current_build().get_plan(ScorePlan, self.params, self.workdir, str(self.date), self.set, self.model)

    @override
    def get_link_name(self) -> str:
        return "evaluate"

    @override
    def get_step(self, plan: Plan | ScorePlan) -> Step:
        if isinstance(plan, ScorePlan):
            return plan.step
        return super().get_step(plan)

    @override
    def get_dependencies(self, plan: Plan | ScorePlan) -> list[luigi.Task]:
        if isinstance(plan, ScorePlan):  # `execute` runs them, because they have no links.
            return []
        return super().get_dependencies(plan)

    @override
    def lock_project(self, project: Project) -> None:
        if not self.model:
            super().lock_project(project)

    @override
    def maintain_workdir(self, plan: Plan | ScorePlan) -> None:
        if isinstance(plan, Plan):
            super().maintain_workdir(plan)

    @override
    def is_complete(self, plan: Plan | ScorePlan) -> bool:
        if isinstance(plan, ScorePlan):
            return plan.step.is_complete_with_dependencies
        return super().is_complete(plan)

    @override
    def execute(self, plan: Plan | ScorePlan) -> DynamicDependencies:
        if isinstance(plan, ScorePlan):
            run_standalone_step(plan.step, plan.params.launch)
        else:
            yield from super().execute(plan)

    @override
    def format_summary(self, plan: Plan | ScorePlan) -> str:
        if isinstance(plan, ScorePlan):
            return format_score_summary(plan.step)
        return format_evaluation_summary(plan)


class GatedTask(ProjectTask):
    """A task that rejects an export that breaks a rule, unless `--confirm` names that export."""

    confirm = luigi.Parameter("", description="The name of a rejected export, to accept it although it breaks a rule.")

    @override
    def get_plan(self) -> Plan:
        plan = super().get_plan()
        if plan.params.task is None:
            raise StillhouseError(
                f"{plan.params_file} has no `task`, so there is nothing to serve. Add one, or run Evaluate."
            )
        return plan

    def is_confirmed(self, plan: Plan) -> bool:
        """Return True if `--confirm` names the plan's export."""
        return bool(self.confirm == plan.steps["export"].directory.name)

    def format_confirm_command(self, plan: Plan) -> str:
        """Return the shell command that accepts the plan's export or, if there is no params file, the argument."""
        if plan.params_file.suffix == MAPPING_SUFFIX:
            return f'run_task(..., confirm="{plan.steps["export"].directory.name}")'
        # The nearest class that this module defines, since `--module pipeline` cannot find a user's subclass.
        task_class = next(base for base in type(self).__mro__ if base.__module__ == __name__)
        command = ["luigi", "--module", "pipeline", task_class.__name__]
        for option in ("params", "workdir", "set", "date"):
            value = getattr(self, option)
            if value:
                command += [f"--{option}", str(value)]
        return shlex.join([*command, "--confirm", plan.steps["export"].directory.name])


class Export(GatedTask, StepTask):
    """Fine-tune the subnet that meets the goal, and write it as a Hugging Face model directory and an ONNX file.

    If only the int8 teacher meets the goal, it is written instead.
    The steps depend on which model Evaluate selects, so they are dynamic dependencies.
    """

    defer_evidence = luigi.BoolParameter(description="Leave the rules about evidence to Publish, which sets this.")

    @override
    def get_link_name(self) -> str:
        return "export"

    @override
    def get_output_directory(self, plan: Plan) -> Path:
        if plan.add_export_steps():
            return super().get_output_directory(plan)
        return plan.directory / self.get_link_name()

    @override
    def get_dependencies(self, plan: Plan) -> list[luigi.Task]:
        return [self.clone(Evaluate, model="")]

    def _find_unconfirmed_violations(self, plan: Plan) -> list[Violation]:
        if self.is_confirmed(plan):
            return []
        return find_export_violations(plan)

    @override
    def is_complete(self, plan: Plan) -> bool:
        if not is_export_built(plan):
            return False
        if self._find_unconfirmed_violations(plan):
            return bool(self.defer_evidence)
        return is_export_promoted(plan, plan.steps["export"].directory)

    @override
    def execute(self, plan: Plan) -> DynamicDependencies:
        if plan.add_export_steps():
            if "finish" not in plan.steps:  # The teacher is exported, so a student's link must not look current.
                (plan.directory / "finish").unlink(missing_ok=True)
            yield super().get_dependencies(plan)  # `StepTask`'s: the tasks of the export step's dependencies.
            yield from super().execute(plan)
        else:
            for name in EXPORT_MANAGED_STEP_NAMES:  # The export for an earlier goal must not look current.
                plan.get_link_path(name).unlink(missing_ok=True)
        reason = describe_unmet_goal(plan, "evaluate") or describe_unmet_goal(plan, "export")
        if reason:
            yield create_rejection(reason)
            return
        violations = self._find_unconfirmed_violations(plan)
        if not violations:
            promote_export(plan, plan.steps["export"].directory)
        elif not self.defer_evidence:
            yield create_rejection(describe_violations(plan, violations, self.format_confirm_command(plan)))

    @override
    def format_summary(self, plan: Plan) -> str:
        return format_export_summary(plan)


class Publish(GatedTask):
    """Point `live` at the export, unless it breaks one of the rules for publishing. The output is the `live` link."""

    @override
    def get_link_name(self) -> str:
        return "live"

    @override
    def get_dependencies(self, plan: Plan) -> list[luigi.Task]:
        # One confirmation overrides every rule, so all violations must be reported together.
        return [self.clone(Export, defer_evidence=True)]

    @override
    def is_complete(self, plan: Plan) -> bool:
        if not is_export_built(plan):
            return False
        return ReleaseRegistry(plan.directory).is_up_to_date(plan.steps["export"])

    @override
    def maintain_workdir(self, plan: Plan) -> None:
        super().maintain_workdir(plan)
        ReleaseRegistry(plan.directory).save_if_rebuilt()

    @override
    def execute(self, plan: Plan) -> DynamicDependencies:
        plan.add_export_steps()  # Export may have run in another process.
        violations = publish_export(plan, self.is_confirmed(plan))
        if violations:
            yield create_rejection(describe_violations(plan, violations, self.format_confirm_command(plan)))

    @override
    def format_summary(self, plan: Plan) -> str:
        live_link = plan.directory / "live"
        summary = f"{live_link} is {live_link.resolve().name}"
        if is_symlink_to(live_link, plan.steps["export"].directory):
            return summary
        return f"This export was rolled back, and stays unpublished. {summary}"


class Nightly(Publish):
    """Run every stage and publish the result, for one date. This is the task to run from cron."""


class Clean(WorkdirTask):
    """Remove old steps that no project in the workdir needs. It runs once in each build."""

    days = luigi.OptionalFloatParameter(None, description="Remove steps older than this. 14, unless --keep is given.")
    keep = luigi.OptionalIntParameter(None, description="Keep this many of each stage's newest unused steps.")
    dry_run = luigi.BoolParameter(description="Only list the steps that would be removed.")

    _completed_build: Build | None = None

    @override
    def complete(self) -> bool:
        return self._completed_build is get_current_build()

    @override
    def run(self) -> None:
        clean_workdir(self.load_project().workdir, self.days, self.keep, self.dry_run)
        self._completed_build = get_current_build()
