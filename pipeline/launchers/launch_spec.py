"""The resources that a step runs on: one node or all, the number of processes on each, and whether it uses GPUs."""

from pathlib import Path
from typing import Literal

from pipeline.workspace.steps import Step
from stages.config import BaseConfig, LaunchConfig
from stages.core.specs import AnnotateSpec, DistillSpec, ResolvedTaskConfig, StepSpec, TeacherSpec

# Maps a spec's `stage` to its key in `launch.slurm.stages`, if the two differ.
SLURM_STAGE_NAMES = {
    "train_teacher": "teacher",
    "index": "teacher",
    "mine": "teacher",
    "score_teacher": "evaluate",
    "measure": "evaluate",
}


class LaunchSpec(BaseConfig):
    """Everything that a node needs to run its part of a step. It is stored on disk for a Slurm job.

    Attributes:
        name: The step's name, for messages.
        stage: The name under which `launch.slurm.stages` configures the step's stage.
        directory: The step's output directory.
        launch: The `launch` section of the params file.
        is_distributed: Whether the step is distributed over all nodes. Otherwise it runs on one.
        processes: The number of workers on each node. `auto` is one for each GPU, or one on a CPU.
        uses_gpu: Whether the step uses GPUs if there are any.
        online: Whether the workers may access the Hugging Face Hub.
    """

    name: str
    stage: str
    directory: Path
    launch: LaunchConfig
    is_distributed: bool
    processes: Literal["auto"] | int
    uses_gpu: bool
    online: bool

    def to_json(self) -> str:
        """Serialize without default values, so that the fields that the user did not set stay unset when parsed."""
        return self.model_dump_json(exclude_defaults=True)


def _is_training_step(spec: StepSpec) -> bool:
    if isinstance(spec, TeacherSpec):
        return spec.training is not None
    return isinstance(spec, DistillSpec)


def _reads_hub_dataset(spec: StepSpec) -> bool:
    task = getattr(spec, "task", None)
    if not isinstance(task, ResolvedTaskConfig):
        return False
    # Only a split of a hub dataset has a revision.
    return any(split_ref.revision for split_ref in task.split_refs.values())


def build_launch_spec(step: Step, launch: LaunchConfig) -> LaunchSpec:
    """Decide which of the resources in `launch` the stage of `step` can use."""
    stage = step.spec.stage
    uses_gpu = _is_training_step(step.spec) or stage in ("index", "mine", "score_teacher", "measure")
    is_distributed = uses_gpu or stage == "shard"
    if isinstance(step.spec, AnnotateSpec):
        uses_gpu = step.spec.annotator.model is not None
        if not uses_gpu:  # An endpoint is called from this machine, so that its API key is not sent to other nodes.
            launch = launch.model_copy(update={"hosts": (), "slurm": None})

    processes = launch.processes
    if not is_distributed:
        processes = 1
    elif stage == "shard" and processes == "auto":
        processes = 1  # One tokenizer already uses all cores.

    return LaunchSpec(
        name=step.name,
        stage=SLURM_STAGE_NAMES.get(stage, stage),
        directory=step.directory,
        launch=launch,
        is_distributed=is_distributed,
        processes=processes,
        uses_gpu=uses_gpu,
        online=_reads_hub_dataset(step.spec),
    )
