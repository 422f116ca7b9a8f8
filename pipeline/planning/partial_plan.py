"""The resolved models and settings of a project, from which its steps are planned."""

from pipeline.planning.base_plan import BasePlan
from pipeline.planning.default_rounds import build_requested_rounds
from pipeline.planning.images import (
    check_image_layers,
    resolve_teacher_vision,
)
from pipeline.planning.max_length import (
    cap_default_max_length,
    cap_to_saved_length,
    check_init_model_length,
    get_position_limit,
    is_max_length_set,
)
from pipeline.planning.rounds import resolve_rounds
from pipeline.planning.search import (
    Embedder,
    apply_embedder_settings,
    resolve_mining_embedder,
)
from pipeline.planning.teacher import (
    adapt_config_to_task,
    check_teacher,
    infer_task_from_teacher,
    resolve_teacher_files,
    should_train_teacher,
)
from pipeline.planning.warm_start import WarmStartResolver
from pipeline.workspace.ownership import check_owner
from pipeline.workspace.steps import Step
from stages.config import ModelShape, TaskConfig
from stages.core.errors import StillhouseError
from stages.core.specs import (
    AnnotateSpec,
    StepSpec,
)
from stages.model_config import ModelConfig, read_supernet_shapes


class PartialPlan(BasePlan):
    """A project whose models and rounds are resolved and validated, with the steps that have been planned so far.

    Attributes:
        steps: The steps that have been added, by name.
        rounds: The entries of `distill`, with their defaults resolved.
        warm_starts: Chooses the initial weights of training steps from the live release.
        teacher_weights: The teacher's files before fine-tuning.
        tokenizer: The teacher's tokenizer files.
        teacher_config: The teacher's architecture, adapted to the task.
        trains_teacher: Whether the `teacher` step fine-tunes the teacher.
        image_encoder: The image encoder to add to a teacher that has none, or None.
        plugins: The source files of the task's user-defined modules, by module name, or None.
        position_limit: The maximum number of text tokens that the teacher and every `init` model accept.
        max_length: The sequence length in tokens. Unless the user set it, the task's shard step may increase it.
        embedder: The model that encodes a search task's documents, or None.
    """

    def __init__(self, params_file: str, workdir: str, date: str, overrides: str = "") -> None:
        super().__init__(params_file, workdir, date, overrides)
        check_owner(self)
        self.warm_starts = WarmStartResolver(self)
        self.steps: dict[str, Step] = {}

        self.teacher_weights, self.tokenizer = resolve_teacher_files(self.params, self.input_resolver)
        pretrained_config = ModelConfig.from_directory(self.teacher_weights.path)
        configured_task = self.params.task
        self.trains_teacher = should_train_teacher(self.params)
        self.params = infer_task_from_teacher(pretrained_config, self.params)
        self.plugins = self._resolve_task_plugins()
        try:
            self._resolve_models(configured_task, pretrained_config)
        except StillhouseError as error:
            prefix = f"{self.params_file}: "
            raise StillhouseError(prefix + str(error).removeprefix(prefix)) from None
        self.max_length = cap_default_max_length(self.params, self.position_limit)
        self.embedder: Embedder | None = None
        if self.params.task and self.params.task.declared_capabilities.is_search:
            self._resolve_search_settings(self.params.task)

    @property
    def shard_steps(self) -> list[Step]:
        """The task's shard step and then the corpus's, for those that the project has."""
        return [self.steps[name] for name in ("shard-task", "shard-corpus") if name in self.steps]

    def add_step(self, name: str, spec: StepSpec, *dependencies: Step) -> Step:
        """Add the step `name`, and return it."""
        self.steps[name] = Step(name, spec, self.workdir, dependencies)
        return self.steps[name]

    def get_annotate_spec(self) -> AnnotateSpec | None:
        """Return the spec of the `annotate` step, or None if the plan has none."""
        if "annotate" not in self.steps:
            return None
        spec = self.steps["annotate"].spec
        assert isinstance(spec, AnnotateSpec)
        return spec

    def _resolve_models(self, configured_task: TaskConfig | None, pretrained_config: ModelConfig) -> None:
        """Validate the models, and set `teacher_config`, `image_encoder`, `position_limit` and `rounds`.

        Args:
            configured_task: The params file's `task`, before `infer_task_from_teacher`.
            pretrained_config: The teacher's architecture as it was saved.
        """
        params = self.params
        text_config = adapt_config_to_task(configured_task, pretrained_config)
        teacher_length = cap_default_max_length(params, get_position_limit(text_config))
        check_teacher(params.model_copy(update={"max_length": teacher_length}), text_config)
        self.teacher_config, self.image_encoder = resolve_teacher_vision(text_config, params, self.input_resolver)
        self.position_limit = get_position_limit(self.teacher_config)  # Each `init` model may lower it.
        has_task = params.task is not None
        requested_rounds = build_requested_rounds(params, self.teacher_config)
        self.rounds = resolve_rounds(requested_rounds, self.teacher_config, has_task, self._load_init_config)
        if self.teacher_config.vision:
            check_image_layers(self.rounds, self.teacher_config.vision, self.input_resolver)

    def _load_init_config(self, model_name: str) -> tuple[ModelConfig, list[ModelShape]]:
        """Return the configuration and the subnet shapes of an `init` model, and lower `position_limit` to fit it."""
        weights, _ = self.input_resolver.resolve_model(model_name, "init")
        config = ModelConfig.from_directory(weights.path)
        self.position_limit = min(self.position_limit, get_position_limit(config))
        check_init_model_length(self.params, config, model_name)
        return config, read_supernet_shapes(weights.path)

    def _resolve_search_settings(self, task: TaskConfig) -> None:
        """Set `max_length` and `embedder`, and fill in the task's prompts and similarity."""
        if not is_max_length_set(self.params):  # The length at which the teacher is served, whatever the data.
            self.max_length = cap_to_saved_length(self.teacher_weights.path, self.position_limit)
        if task.declared_capabilities.has_document_index:
            self.embedder = Embedder(self.teacher_weights, self.tokenizer, self.max_length)
        else:
            self.embedder = resolve_mining_embedder(task, self.input_resolver)
        if self.embedder:
            task = apply_embedder_settings(task, self.embedder.weights.path)
            self.params = self.params.model_copy(update={"task": task})
