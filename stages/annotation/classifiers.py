"""Sequence classifiers as annotators: with their own classes, or zero-shot through natural language inference (NLI)."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from stages.annotation.annotator import Query
from stages.annotation.local_model import LocalAnnotator
from stages.annotation.prompts import AnnotatorPrompt, list_choices
from stages.core.io import JsonDict
from stages.core.specs import AnnotatorSpec
from stages.data.sequences import Array
from stages.model_config.files import read_output_labels
from stages.tasks.output_scores import softmax


class _SequenceClassifier(LocalAnnotator):
    """An answer's `scores` are the logits of all the model's outputs."""

    auto_class_name = "AutoModelForSequenceClassification"

    @cached_property
    def output_labels(self) -> list[str]:
        """The case-folded label of each output."""
        assert self.spec.model
        return [label.casefold() for label in read_output_labels(self.spec.model.path)]

    @override
    def compute_scores(self, inputs: dict[str, Tensor]) -> Array:
        text_config = self.model.config.get_text_config()
        if getattr(text_config, "pad_token_id", None) is None:
            text_config.pad_token_id = -1  # A decoder's head rejects a batch without one. No token has this ID.
        return self.model(**inputs).logits.float().cpu().numpy()


class ClassifierAnnotator(_SequenceClassifier):
    """A classifier that has an output for each of the task's classes. Its other outputs are ignored."""

    @cached_property
    def _output_indices(self) -> list[int]:
        return [self.output_labels.index(choice.casefold()) for choice in list_choices(self.spec)]

    @override
    def describe_query(self, query: Query) -> Any:
        return query.texts

    @override
    def tokenize_query(self, query: Query) -> Mapping[str, list[int]]:
        return self.tokenizer(*query.texts, verbose=False)

    @override
    def compute_probabilities(self, answers: Sequence[JsonDict]) -> list[float]:
        logits = np.array(answers[0]["scores"])[self._output_indices]
        if self.spec.multi_label:
            return torch.from_numpy(logits).sigmoid().tolist()
        return softmax(logits).tolist()


class NliAnnotator(_SequenceClassifier):
    """Scores a class by whether the text entails its hypothesis, as transformers' zero-shot pipeline does."""

    def __init__(self, spec: AnnotatorSpec) -> None:
        super().__init__(spec)
        self.prompt = AnnotatorPrompt(spec)

    @property
    @override
    def is_per_class(self) -> bool:
        return True

    @cached_property
    def _entailment_index(self) -> int:
        return next(index for index, label in enumerate(self.output_labels) if label.startswith("entail"))

    @cached_property
    def _contradiction_index(self) -> int:
        """The output for contradiction or, in a model with two outputs, the one for "not entailment"."""
        for index, label in enumerate(self.output_labels):
            if label.startswith("contradict"):
                return index
        return -1 if self._entailment_index == 0 else 0

    @override
    def describe_query(self, query: Query) -> tuple[str, str]:
        return "\n".join(query.texts), self.prompt.render(query.texts, query.class_index)

    @override
    def tokenize_query(self, query: Query) -> Mapping[str, list[int]]:
        premise, hypothesis = self.describe_query(query)
        return self.tokenizer(premise, hypothesis, verbose=False)

    @override
    def compute_probabilities(self, answers: Sequence[JsonDict]) -> list[float]:
        logits = np.array([answer["scores"] for answer in answers])  # [classes, outputs]
        if self.spec.multi_label:
            return softmax(logits[:, [self._entailment_index, self._contradiction_index]])[:, 0].tolist()
        return softmax(logits[:, self._entailment_index]).tolist()
