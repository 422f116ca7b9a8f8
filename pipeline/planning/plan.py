"""The plan: the graph of steps that a params file describes, each named by a hash of its inputs."""

from pipeline.planning.evaluation_steps import add_prune_and_evaluate_steps, add_selected_model_steps
from pipeline.planning.partial_plan import PartialPlan
from pipeline.planning.shard_steps import add_shard_steps
from pipeline.planning.training_steps import add_distill_step, add_teacher_steps
from stages.core.io import read_record


class Plan(PartialPlan):
    """The steps of a project. Creating a plan reads and validates the inputs, and runs no step except `merge`.

    `steps` ends with `evaluate` until that step has selected a model. See `add_export_steps`.
    """

    def __init__(self, params_file: str, workdir: str, date: str, overrides: str = "") -> None:
        super().__init__(params_file, workdir, date, overrides)
        add_shard_steps(self)
        add_teacher_steps(self)
        for round_number, round_config in enumerate(self.rounds, 1):
            add_distill_step(self, round_number, round_config)
        add_prune_and_evaluate_steps(self)
        self.add_export_steps()
        self.digest_cache.save()

    def add_export_steps(self) -> bool:
        """Add `finish`, the baselines and `export`, whose keys depend on the model that `evaluate` selected.

        Returns:
            False if `evaluate` is incomplete or selected no model.
        """
        evaluate_step = self.steps["evaluate"]
        if not evaluate_step.is_complete_with_dependencies:
            return False
        selected_name = read_record(evaluate_step.directory / "result.json")["chosen"]
        if not selected_name:
            return False
        if "export" not in self.steps:
            add_selected_model_steps(self, selected_name)
        return True
