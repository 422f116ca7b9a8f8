"""Planning a search task: its prompts and similarity function, and the steps that only such a task has."""

from pathlib import Path
from typing import NamedTuple

from pipeline.planning.inputs import InputResolver
from pipeline.planning.max_length import cap_to_saved_length, get_position_limit
from pipeline.workspace.steps import Step
from stages.config import PromptsConfig, ServingConfig, TaskConfig
from stages.config.sentence_model import SentenceModelSettings
from stages.core.errors import StillhouseError
from stages.core.process import get_processor_name
from stages.core.specs import ArtifactRef, IndexSpec, MineSpec, ResolvedTaskConfig, ScoreTeacherSpec
from stages.model_config import SENTENCE_TRANSFORMERS_FILE_PATTERNS, ModelConfig

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SIMILARITY_NAMES = {"cosine": "cosine", "dot": "dot", "dot_product": "dot"}  # By sentence-transformers' name.


class Embedder(NamedTuple):
    """The model that encodes a task's documents: a retrieval task's teacher, or a reranking task's `embedder`."""

    weights: ArtifactRef
    tokenizer: ArtifactRef
    max_length: int


def apply_embedder_settings(task: TaskConfig, model_directory: Path) -> TaskConfig:
    """Return `task` with the `prompts` and the `similarity` that it does not set taken from the embedder's files."""
    settings = SentenceModelSettings(model_directory)
    stored_prompts = PromptsConfig(query=settings.query_prompt, document=settings.document_prompt)
    configured_prompts = task.prompts.model_dump(exclude_none=True) if task.prompts else {}
    prompts = stored_prompts.model_copy(update=configured_prompts)
    if (prompts.query or prompts.document) and not settings.include_prompt:
        raise StillhouseError(
            f"{model_directory} pools with `include_prompt: false`, which is not supported with prompts. "
            "Use another model, or set both `task.prompts` to empty strings."
        )
    stored_similarity = settings.model_settings.get("similarity_fn_name") or "cosine"
    similarity = task.similarity or SIMILARITY_NAMES.get(stored_similarity)
    if similarity is None:
        raise StillhouseError(
            f"{model_directory} compares vectors by {stored_similarity} distance. "
            "Set `task.similarity` to `cosine` or `dot`."
        )
    return task.model_copy(update={"prompts": prompts, "similarity": similarity})


def mines_candidates(task: TaskConfig) -> bool:
    """Return whether `task` needs candidate lists, and has documents to retrieve them from instead of a file."""
    return bool(task.declared_capabilities.has_candidate_lists and task.documents and not task.candidates)


def resolve_mining_embedder(task: TaskConfig, inputs: InputResolver) -> Embedder | None:
    """Return the model that mines the candidates of `task`, or None if the task does not mine any."""
    if not mines_candidates(task):
        return None
    name = task.embedder or DEFAULT_EMBEDDER
    weights, tokenizer = inputs.resolve_model(name, "task.embedder", SENTENCE_TRANSFORMERS_FILE_PATTERNS)
    config = ModelConfig.from_directory(weights.path)
    head = config.head
    if config.decoder or (head and head.type == "sequence"):
        raise StillhouseError(f"{inputs.params_file}: `task.embedder`: {name} is not an embedding model. Use one.")
    if head and head.unsupported_reason:
        raise StillhouseError(f"{inputs.params_file}: `task.embedder`: {name} {head.unsupported_reason}")
    return Embedder(weights, tokenizer, cap_to_saved_length(weights.path, get_position_limit(config)))


def build_search_steps(
    task: ResolvedTaskConfig, embedder: Embedder, plugins: dict[str, ArtifactRef] | None, workdir: Path
) -> list[Step]:
    """Return the `index` step and, for a task with candidate lists, the `mine` step that depends on it."""
    index_spec = IndexSpec(
        task=task, model=embedder.weights, tokenizer=embedder.tokenizer, max_length=embedder.max_length, plugins=plugins
    )
    index_step = Step("index", index_spec, workdir)
    if not task.declared_capabilities.has_candidate_lists:
        return [index_step]
    mine_spec = MineSpec(
        task=task,
        model=embedder.weights,
        max_length=embedder.max_length,
        index=index_step.artifact_ref,
        plugins=plugins,
    )
    return [index_step, Step("mine", mine_spec, workdir, (index_step,))]


def build_score_teacher_step(
    steps: dict[str, Step], serving: ServingConfig, plugins: dict[str, ArtifactRef] | None
) -> Step:
    """Return the `score-teacher` step, which depends on `teacher` and `shard-task` in `steps` and on no round."""
    teacher_step = steps["teacher"]
    shard_step = steps["shard-task"]
    spec = ScoreTeacherSpec(
        teacher=teacher_step.artifact_ref,
        shards=shard_step.artifact_ref,
        serving=serving,
        processor=get_processor_name(),
        plugins=plugins,
    )
    return Step("score-teacher", spec, teacher_step.workdir, (shard_step, teacher_step))
