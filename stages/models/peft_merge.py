"""Merges a PEFT adapter into its base model. Importing this module is slow, because it imports transformers."""

from pathlib import Path
from typing import Any, NamedTuple

import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.model_config.adapter import ADAPTER_WEIGHTS_FILE, read_adapter_config
from stages.model_config.files import read_model_class_name
from stages.models.huggingface_loader import load_available_weights

# Keyed by the `task_type` in adapter_config.json.
_AUTO_CLASS_NAMES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_OUTPUT_WEIGHT_SUFFIXES = (".classifier.weight", ".classifier.out_proj.weight")
_EMBEDDING_WEIGHT_SUFFIXES = ("word_embeddings.weight", "word_embeddings.base_layer.weight")
_MAX_CAUSE_LENGTH = 300  # Characters of the underlying error's message to quote.
_ADAPTER_KEY_PREFIX = "base_model.model."
_MANUAL_MERGE_REMEDY = "Merge it with peft's `merge_and_unload`, and give the directory that `save_pretrained` writes."


class MergedModel(NamedTuple):
    """A transformers model, and the names of its weights that are random, because no file has them."""

    model: Any
    random_weight_names: set[str]


def _select_model_class(adapter_config: JsonDict, base_directory: Path) -> Any:
    """Return the transformers class that the adapter was trained on. No module that the adapter names is imported."""
    class_name = _AUTO_CLASS_NAMES.get(adapter_config.get("task_type") or "")
    if class_name is None:
        auto_mapping = adapter_config.get("auto_mapping") or {}
        class_name = auto_mapping.get("base_model_class") or read_model_class_name(base_directory)
    model_class = getattr(transformers, str(class_name), None)
    return model_class if hasattr(model_class, "from_pretrained") else transformers.AutoModel


def _load_base_model(base_directory: Path, adapter_config: JsonDict, adapter_weights: dict[str, Tensor]) -> MergedModel:
    """Load the base model, with as many outputs and token embeddings as the adapter has."""
    config = transformers.AutoConfig.from_pretrained(base_directory, trust_remote_code=False)
    for name, weight in adapter_weights.items():
        if name.endswith(_OUTPUT_WEIGHT_SUFFIXES) and len(weight) != config.num_labels:
            config.num_labels = len(weight)
    model_class = _select_model_class(adapter_config, base_directory)
    model, unloaded_names = load_available_weights(model_class, base_directory, config)
    for name, weight in adapter_weights.items():
        if name.endswith(_EMBEDDING_WEIGHT_SUFFIXES):
            model.resize_token_embeddings(len(weight), mean_resizing=False)
    adapter_names = {name.removeprefix(_ADAPTER_KEY_PREFIX) for name in adapter_weights}
    return MergedModel(model, unloaded_names - adapter_names)


def load_merged_model(adapter_directory: Path, base_directory: Path) -> MergedModel:
    """Load the base model in fp32, and add the adapter's weights to it.

    Raises:
        StillhouseError: If peft is not installed, or the adapter cannot be merged or does not fit the base model.
    """
    description = f"The PEFT adapter {adapter_directory}"
    try:
        import peft
    except ImportError as error:
        raise StillhouseError(f"{description} needs stillhouse's `peft` extra. Or: {_MANUAL_MERGE_REMEDY}") from error

    try:
        adapter_weights = load_file(adapter_directory / ADAPTER_WEIGHTS_FILE)
        peft_config = peft.PeftConfig.from_pretrained(str(adapter_directory))
        if peft_config.is_prompt_learning:
            raise StillhouseError(f"{description} learns a prompt, which cannot be merged. Use one such as LoRA.")
        base = _load_base_model(base_directory, read_adapter_config(adapter_directory), adapter_weights)
        peft_model = peft.get_peft_model(base.model, peft_config)
        load_result: Any = peft.set_peft_model_state_dict(peft_model, adapter_weights)
        if load_result.unexpected_keys:
            raise ValueError(f"the model has no {load_result.unexpected_keys[0]}")
        merged_model = peft_model.merge_and_unload(safe_merge=True)
    except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise StillhouseError(
            f"{description} does not load into {base_directory} ({cause}). Check its `base_model_name_or_path`. Or: "
            f"{_MANUAL_MERGE_REMEDY}"
        ) from error
    return MergedModel(merged_model.eval(), base.random_weight_names)
