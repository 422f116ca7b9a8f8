"""The compare step: before publishing, scores the candidate export and earlier releases on each one's dev set."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stages.core.errors import RetryableError
from stages.core.io import JsonDict, read_record
from stages.core.specs import CompareSpec, ReleaseRef
from stages.core.step_files import TRAINING_TEXT_HASHES_FILE
from stages.data.sequences import Array, compute_text_hash
from stages.data.shards import ShardSet
from stages.data.vector_search import VectorBlock, iterate_stored_documents, iterate_stored_vectors
from stages.gate.evidence import compare_on_dev_set
from stages.gate.records import DevSetComparison, ReleaseComparison
from stages.gate.rules import TEACHER
from stages.inference.predictor import Predictor
from stages.tasks import Kind
from stages.tasks.evaluation_set import AGREEMENT_METRIC, EvaluationSet, load_evaluation_sets
from stages.tasks.stored_predictions import load_predictions
from stages.tasks.student_index import embed_documents, rank_vectors


class DevExample(NamedTuple):
    """The dev examples that have the same texts.

    Attributes:
        texts: The model's inputs.
        targets: Each distinct target, keyed by its `Kind.get_label_aliases`.
    """

    texts: Any
    targets: dict[frozenset[str], Any]

    @property
    def label_aliases(self) -> set[str]:
        """The aliases of all targets."""
        return set().union(*self.targets)


class ComparedExport:
    """An export with the shards that it was trained and selected on.

    Args:
        spec: Gives the `serving` settings.
        release: The export and its shards.
        measure_directory: The directory of the `measure` step whose teacher predictions replace missing labels.
    """

    def __init__(self, spec: CompareSpec, release: ReleaseRef, measure_directory: Path | None = None) -> None:
        self.serving = spec.serving
        self.directory = release.export.path
        self.shards = ShardSet(release.shards.path)
        if measure_directory and not self.shards.has_labels("dev"):
            self.dev_set = load_evaluation_sets(self.shards, measure_directory)["dev"]
        else:
            self.dev_set = EvaluationSet.from_shards(self.shards, "dev")
        self.training_text_hashes: Array = np.load(self.directory / TRAINING_TEXT_HASHES_FILE)
        self._predictions: dict[int, Any] = {}  # By text hash.

    @property
    def _dev_targets(self) -> Sequence[Any]:
        """The dev labels or, without them, the annotator's or the teacher's predictions. It may be empty."""
        return self.dev_set.targets or self.dev_set.reference_predictions or ()

    @property
    def has_annotated_dev(self) -> bool:
        """Whether dev has no labels, so that the annotator's predictions are its targets."""
        return self.dev_set.targets is None and self.dev_set.annotator_predictions is not None

    @cached_property
    def dev_examples(self) -> dict[int, DevExample]:
        """The dev examples, by the hash of their texts."""
        examples_by_hash: dict[int, DevExample] = {}
        for texts, target in zip(self.dev_set.texts, self._dev_targets, strict=False):
            text_hash = compute_text_hash(self.dev_set.kind.get_identifying_texts(texts))
            example = examples_by_hash.setdefault(text_hash, DevExample(texts, {}))
            aliases = frozenset(self.dev_set.kind.get_label_aliases(target))
            example.targets[aliases] = target
        return examples_by_hash

    @property
    def has_classes(self) -> bool:
        """Whether its kind of task predicts classes."""
        return any(self.dev_set.kind.get_class_items(target) is not None for target in self._dev_targets)

    @cached_property
    def trained_classes(self) -> list[str]:
        """The classes of the training rows. A head that was fine-tuned before can have outputs for more."""
        labels: set[str] = set()
        for block in self.shards.get_split("train").blocks:
            for target in block.read_targets():
                class_items = self.dev_set.kind.get_class_items(target) or {}
                labels.update(class_items.values())
        return sorted(labels)

    @cached_property
    def teacher_digest(self) -> str:
        """The digest of the weights that its teacher was loaded from."""
        settings = read_record(self.directory / "settings.json")
        return str(settings["identity"]["inputs"]["teacher"]["digest"])

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.directory, self.serving.threads, self.dev_set.kind.task.kind)

    def predict(self, examples: list[Any]) -> list[Any]:
        """Return a prediction for each example's texts. Predictions are cached, because dev sets overlap."""
        hashes = list(map(compute_text_hash, examples))
        pending = {key: texts for key, texts in zip(hashes, examples, strict=True) if key not in self._predictions}
        if pending:
            answers = self._predictor.predict(list(pending.values()), self.serving.batch_size)
            predictions = self.dev_set.kind.build_predictions(answers, documents=None)
            self._predictions.update(zip(pending, predictions, strict=True))
        return [self._predictions[key] for key in hashes]

    def iterate_index(self, owner: "ComparedExport") -> Iterable[VectorBlock]:
        """Return the vectors of the documents of `owner`: its teacher's or, with `index: student`, this export's."""
        documents = owner.dev_set.documents
        assert documents is not None
        if owner.dev_set.kind.task.index != "student":
            return iterate_stored_vectors(documents)
        predictor = self._predictor

        def run_model(examples: EvaluationSet) -> list[Array]:
            return predictor.compute_outputs(examples.rows, self.serving.batch_size, predictor.kind)

        return embed_documents(predictor.kind, predictor.tokenizer, iterate_stored_documents(documents), run_model)

    def search_documents(self, examples: list[Any], owner: "ComparedExport") -> None:
        """Make `predict` return, for each query in `examples`, its ranking of the documents of `owner`."""
        predictions = self.predict(examples)
        rankings = rank_vectors(owner.dev_set.kind, predictions, self.iterate_index(owner))
        for prediction, ranking in zip(predictions, rankings, strict=True):
            prediction["ranking"] = ranking


def _compare_on_release_index(candidate: ComparedExport, release: ComparedExport) -> DevSetComparison:
    """Score both models' vectors for the release's dev queries, on the index that the release is served with."""
    dev_set = release.dev_set
    if dev_set.targets is None:
        dev_set.teacher_predictions = load_predictions(release.directory, TEACHER, "fp32")["dev"]
    metric, targets = dev_set.get_metrics()[dev_set.metric_name]
    texts = list(dev_set.texts)
    candidate_queries = candidate.predict(texts)
    release_queries = release.predict(texts)
    has_same_dimensions = candidate_queries[0]["vector"].shape == release_queries[0]["vector"].shape
    # One search for both models, because a student's index is encoded anew for each.
    queries = release_queries + candidate_queries if has_same_dimensions else release_queries
    rankings = rank_vectors(dev_set.kind, queries, release.iterate_index(release))
    release_predictions = [{"ranking": ranking} for ranking in rankings[: len(texts)]]
    candidate_rankings = rankings[len(texts) :] or [[]] * len(texts)
    candidate_predictions = [{"ranking": ranking} for ranking in candidate_rankings]
    return compare_on_dev_set(dev_set.kind, metric, candidate_predictions, release_predictions, targets)


def _find_missing_classes(candidate: ComparedExport, release: ComparedExport) -> list[str]:
    """Return the release's classes that the candidate lacks, ignoring case."""
    if not candidate.has_classes:
        return []
    if candidate.shards.has_labels("train") and release.shards.has_labels("train"):
        candidate_classes = candidate.trained_classes
        release_classes = release.trained_classes
    else:
        candidate_classes = candidate.dev_set.kind.labels
        release_classes = release.dev_set.kind.labels
    normalized_classes = {label.casefold() for label in candidate_classes}
    return [label for label in release_classes if label.casefold() not in normalized_classes]


def _list_unseen_hashes(hashes: Iterable[int], models: Iterable[ComparedExport]) -> list[int]:
    """Return the text hashes that none of `models` was trained on, sorted."""
    unseen = np.fromiter(hashes, np.uint64)
    for model in models:
        unseen = np.setdiff1d(unseen, model.training_text_hashes)
    return unseen.tolist()


def _create_empty_comparison(metric: str = "", error: str | None = None) -> ReleaseComparison:
    return ReleaseComparison(
        metric=metric,
        error=error,
        dev_sets={},
        pooled=None,
        missing_classes=[],
        shared_texts=0,
        relabelled_texts=0,
        teacher_change=0.0,
    )


def _have_same_interface(kind: Kind, other_kind: Kind) -> bool:
    """Return whether both kinds take the same number of texts and give the same type of prediction."""
    if kind.capabilities.is_search != other_kind.capabilities.is_search:
        return False
    return kind.prediction_field == other_kind.prediction_field and len(kind.task.text) == len(other_kind.task.text)


def _flatten_examples(examples: Iterable[DevExample]) -> tuple[list[Any], list[Any]]:
    """Return the texts and the targets, with one entry for each distinct target of each example."""
    texts = []
    targets = []
    for example in examples:
        for target in example.targets.values():
            texts.append(example.texts)
            targets.append(target)
    return texts, targets


def compare_with_release(candidate: ComparedExport, release: ComparedExport) -> ReleaseComparison:
    """Score both models on each one's dev set and on both, excluding the examples that either was trained on.

    The release's dev set is included because a corrupt training file also corrupts the candidate's dev set, if that
    is split from it.
    """
    dev_set = candidate.dev_set
    kind = dev_set.kind
    release_kind = release.dev_set.kind
    if not _have_same_interface(kind, release_kind):
        return _create_empty_comparison(error=f"That one does another kind of task ({release_kind.task.kind}).")
    metric_name = AGREEMENT_METRIC if dev_set.targets is None else dev_set.primary_metric
    comparison = _create_empty_comparison(metric_name)
    comparison["task_kind"] = dev_set.base_kind_name
    comparison["missing_classes"] = _find_missing_classes(candidate, release)

    # A target stores its subtask as an index, which is valid only for the same list of subtasks.
    has_same_subtasks = kind.metadata.get("tasks") == release_kind.metadata.get("tasks")
    release_examples: dict[int, DevExample] = {}
    both_are_labelled = bool(dev_set.targets and release.dev_set.targets)
    both_are_annotated = candidate.has_annotated_dev and release.has_annotated_dev
    if (both_are_labelled or both_are_annotated) and has_same_subtasks:
        release_examples = release.dev_examples
    shared_hashes = candidate.dev_examples.keys() & release_examples.keys()
    comparison["shared_texts"] = len(shared_hashes)
    comparison["relabelled_texts"] = sum(
        candidate.dev_examples[key].label_aliases.isdisjoint(release_examples[key].label_aliases)
        for key in shared_hashes
    )

    all_examples = release_examples | candidate.dev_examples  # A corrected label replaces the old one.
    candidate_hashes = _list_unseen_hashes(candidate.dev_examples, (candidate, release))
    release_hashes = _list_unseen_hashes(release_examples, (candidate, release))
    hashes_by_dev_set = {"candidate": candidate_hashes}
    if release_hashes != candidate_hashes:
        hashes_by_dev_set["release"] = release_hashes
    metric, _ = dev_set.get_metrics()[metric_name]
    pooled_hashes = sorted({*candidate_hashes, *release_hashes})
    if dev_set.documents is not None:  # Both search the candidate's documents, because a larger index is harder.
        for model in (candidate, release):
            model.search_documents([all_examples[key].texts for key in pooled_hashes], candidate)

    def compare_on_examples(hashes: list[int]) -> DevSetComparison:
        texts, targets = _flatten_examples(all_examples[key] for key in hashes)
        return compare_on_dev_set(kind, metric, candidate.predict(texts), release.predict(texts), targets)

    for dev_set_name, hashes in hashes_by_dev_set.items():
        if hashes:
            comparison["dev_sets"][dev_set_name] = compare_on_examples(hashes)
    if pooled_hashes not in (candidate_hashes, release_hashes):
        comparison["pooled"] = compare_on_examples(pooled_hashes)

    is_scored_by_teacher = dev_set.targets is None and not candidate.has_annotated_dev
    if is_scored_by_teacher and comparison["dev_sets"] and candidate.teacher_digest != release.teacher_digest:
        release_report = read_record(release.directory / "report.json")
        old_teacher_agreement = release_report["export"]["dev"][AGREEMENT_METRIC]
        new_teacher_agreement = comparison["dev_sets"]["candidate"]["release_score"]
        comparison["teacher_change"] = old_teacher_agreement - new_teacher_agreement
    return comparison


def run(spec: CompareSpec, output_directory: Path) -> JsonDict:
    """Compare the candidate with `spec.live` and, if it is set, with `spec.best`.

    Returns:
        A `ReleaseComparison` under "live", and one under "best" if `spec.best` is set.
    """
    measure_directory = spec.reference.path if spec.reference else None
    candidate = ComparedExport(spec, spec.candidate, measure_directory)
    result: JsonDict = {}
    for role, release in {"live": spec.live, "best": spec.best}.items():
        if release is None:
            continue
        try:
            release_export = ComparedExport(spec, release)
            result[role] = compare_with_release(candidate, release_export)
            if role == "live" and candidate.dev_set.documents is not None and not result[role]["error"]:
                result[role]["index"] = _compare_on_release_index(candidate, release_export)
                result[role]["index_metric"] = release_export.dev_set.metric_name
        except RetryableError as error:
            if str(spec.candidate.shards.path) in str(error):  # A retry rebuilds the candidate's own shards.
                raise
            result[role] = _create_empty_comparison(error=str(error))
    return result
