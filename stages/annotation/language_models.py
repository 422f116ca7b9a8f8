"""Language models as annotators. As in T0, a choice's score is the summed log-probability of its tokens."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, permutations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from stages.annotation.annotator import Query
from stages.annotation.local_model import MAX_BATCH_TOKENS, LocalAnnotator
from stages.annotation.prompts import YES_NO_CHOICES, AnnotatorPrompt
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.core.specs import AnnotatorSpec
from stages.data.sequences import Array, PackedSequences
from stages.models.generation import sum_target_log_probabilities
from stages.tasks.output_scores import softmax

# The prompts' states are copied for each choice. This bounds the copies in one pass, as a multiple of a batch.
MAX_PROMPT_COPIES = 8


class _LanguageModel(LocalAnnotator):
    """Ranks the classes, or `yes` against `no` for each class of a multi-label task. A prompt is encoded once."""

    def __init__(self, spec: AnnotatorSpec) -> None:
        super().__init__(spec)
        self.prompt = AnnotatorPrompt(spec)
        self.choices = YES_NO_CHOICES if self.prompt.is_per_class else tuple(self.prompt.choices)

    @property
    @override
    def is_per_class(self) -> bool:
        return self.prompt.is_per_class

    @override
    def describe_query(self, query: Query) -> Any:
        return self.prompt.render(query.texts, query.class_index), self.choices

    def tokenize_choice(self, choice: str) -> list[int]:
        """Return the token IDs with which the model would begin to answer `choice`."""
        return list(self.tokenizer(choice, add_special_tokens=False)["input_ids"])

    @abstractmethod
    def encode_prompts(self, inputs: dict[str, Tensor]) -> Any:
        """Return the state that `compute_choice_logits` continues from."""

    @abstractmethod
    def compute_choice_logits(self, state: Any, prompt_indices: Tensor, prefixes: Tensor) -> Tensor:
        """Return [rows, prefix length + 1, vocabulary]: the logits of each token of a choice.

        Args:
            state: The result of `encode_prompts`, which must not be modified.
            prompt_indices: [rows], the prompt of each row.
            prefixes: [rows, prefix length], each choice's tokens without the last, padded on the right.
        """

    @cached_property
    def _targets(self) -> PackedSequences:
        """The tokens of each choice. They end with the end token if one choice would be the start of another."""
        sequences = [self.tokenize_choice(choice) for choice in self.choices]
        for choice, tokens in zip(self.choices, sequences, strict=True):
            has_unknown_token = self.tokenizer.unk_token_id in tokens
            if has_unknown_token or not tokens or sequences.count(tokens) > 1:
                raise StillhouseError(
                    f"The tokenizer of {self.spec.title} cannot encode {choice!r} distinctly. Set `annotator.choices` "
                    "to other words for the classes."
                )
        if any(first == second[: len(first)] for first, second in permutations(sequences, 2)):
            sequences = [[*tokens, self.tokenizer.eos_token_id] for tokens in sequences]
        lengths = np.array([len(tokens) for tokens in sequences])
        return PackedSequences.from_arrays(np.array(list(chain.from_iterable(sequences))), lengths)

    def _score_choices(self, state: Any, prompt_count: int, targets: PackedSequences) -> Array:
        """Return [prompts, choices]. Choices with equal prefixes, such as all one-token choices, share a row."""
        is_prefix_token = targets.build_attention_mask()[:, 1:]
        prefixes = targets.pad_values(targets.tokens)[:, :-1] * is_prefix_token
        unique_prefixes, prefix_indices = np.unique(prefixes, axis=0, return_inverse=True)
        prompt_indices = torch.arange(prompt_count, device=self.device).repeat_interleave(len(unique_prefixes))
        prefix_rows = torch.from_numpy(unique_prefixes).to(self.device).repeat(prompt_count, 1)
        logits = self.compute_choice_logits(state, prompt_indices, prefix_rows)
        scores = []
        for prompt_logits in logits.split(len(unique_prefixes)):
            choice_logits = prompt_logits.float().cpu().numpy()[prefix_indices.ravel()]
            scores.append(np.concatenate(sum_target_log_probabilities(choice_logits, targets)))
        return np.stack(scores)

    @override
    def compute_scores(self, inputs: dict[str, Tensor]) -> Array:
        prompt_count, prompt_length = inputs["input_ids"].shape
        state = self.encode_prompts(inputs)
        max_token_count = MAX_PROMPT_COPIES * MAX_BATCH_TOKENS[self.device.type]
        chunk_size = max(1, max_token_count // (prompt_count * prompt_length))
        scores = []
        for start in range(0, len(self.choices), chunk_size):
            scores.append(
                self._score_choices(state, prompt_count, self._targets.take(slice(start, start + chunk_size)))
            )
        return np.concatenate(scores, axis=1)

    @override
    def compute_probabilities(self, answers: Sequence[JsonDict]) -> list[float]:
        probabilities = softmax(np.array([answer["scores"] for answer in answers]))  # [queries, choices]
        if self.is_per_class:
            return probabilities[:, YES_NO_CHOICES.index("yes")].tolist()
        return probabilities[0].tolist()


class Seq2SeqAnnotator(_LanguageModel):
    """An encoder-decoder, such as Flan-T5."""

    auto_class_name = "AutoModelForSeq2SeqLM"

    @override
    def tokenize_query(self, query: Query) -> Mapping[str, list[int]]:
        prompt = self.prompt.render(query.texts, query.class_index)
        return {"input_ids": self.tokenizer(prompt, verbose=False)["input_ids"]}

    @override
    def encode_prompts(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.model.get_encoder()(**inputs).last_hidden_state

    @cached_property
    def _start_token_ids(self) -> list[int]:
        """The decoder's start token, followed by the start token of a tokenizer that has one, as BART's does."""
        start_ids = [self.model.config.decoder_start_token_id]
        if self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id:
            start_ids.append(self.tokenizer.bos_token_id)
        return start_ids

    @override
    def compute_choice_logits(self, state: Tensor, prompt_indices: Tensor, prefixes: Tensor) -> Tensor:
        start_ids = prefixes.new_tensor(self._start_token_ids).expand(len(prefixes), -1)
        decoder_input_ids = torch.cat([start_ids, prefixes], dim=1)
        outputs = self.model(
            encoder_outputs=(state[prompt_indices],), decoder_input_ids=decoder_input_ids, use_cache=False
        )
        return outputs.logits[:, len(self._start_token_ids) - 1 :]


class CausalAnnotator(_LanguageModel):
    """A decoder-only model. If it has a chat template, the prompt is the user's message."""

    auto_class_name = "AutoModelForCausalLM"

    @cached_property
    def max_input_length(self) -> int:
        """The model's limit, less the longest choice, which follows the prompt."""
        return super().max_input_length - int(self._targets.lengths.max())

    @override
    def tokenize_query(self, query: Query) -> Mapping[str, list[int]]:
        prompt = self.prompt.render(query.texts, query.class_index)
        if not self.tokenizer.chat_template:
            return {"input_ids": self.tokenizer(prompt, verbose=False)["input_ids"]}
        messages = [{"role": "user", "content": prompt}]
        chat = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        return {"input_ids": self.tokenizer(chat, add_special_tokens=False, verbose=False)["input_ids"]}

    @override
    def tokenize_choice(self, choice: str) -> list[int]:
        if self.tokenizer.chat_template:
            return super().tokenize_choice(choice)
        return super().tokenize_choice(f" {choice}")

    @override
    def encode_prompts(self, inputs: dict[str, Tensor]) -> Any:
        return self.model(**inputs, use_cache=True, logits_to_keep=1)

    @override
    def compute_choice_logits(self, state: Any, prompt_indices: Tensor, prefixes: Tensor) -> Tensor:
        first_logits = state.logits[prompt_indices, -1:]
        if prefixes.shape[1] == 0:
            return first_logits
        cache_name = "cache" if "cache" in state else "past_key_values"  # It depends on the version of transformers.
        cache = copy.deepcopy(state[cache_name])
        cache.reorder_cache(prompt_indices)
        later_logits = self.model(input_ids=prefixes, **{cache_name: cache}).logits
        return torch.cat([first_logits, later_logits], dim=1)
