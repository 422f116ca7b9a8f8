"""Load model directories with transformers. Importing this module is slow, so other modules import it on demand."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from stages.core.errors import StillhouseError
from stages.core.timing import loading_timer
from stages.data.sequences import PackedSequences
from stages.model_config import HUGGINGFACE_HEAD_SUFFIXES, ModelConfig
from stages.models.architectures.huggingface_families import HUGGINGFACE_FAMILIES

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# Truncating an image encoder removes its last layers and its classifier, which invalidates these settings.
_STALE_IMAGE_SETTINGS = ("stage_names", "out_features", "out_indices", "id2label", "label2id", "architectures")
_PER_STAGE_IMAGE_SETTINGS = ("depths", "hidden_sizes")
_IMAGE_MODEL_OPTIONS = {"vit": {"add_pooling_layer": False}}


@loading_timer()
def load_transformers_model(
    directory: Path, config: ModelConfig | None = None, has_new_head: bool = False, pretrained: bool = True
) -> Any:
    """Load a transformers model in fp32 and in evaluation mode.

    Args:
        directory: A Hugging Face model directory.
        config: Its `head` selects the model class. The default is the configuration in `directory`.
        has_new_head: Whether the head's weights may be missing. Any other missing weight is an error.
        pretrained: If False, initialize all weights randomly.
    """
    config = config or ModelConfig.from_directory(directory)
    head = config.head
    if head and head.type not in HUGGINGFACE_HEAD_SUFFIXES:  # An embedding head has no transformers class.
        head = None
    if head:
        auto_class_name = f"AutoModel{HUGGINGFACE_HEAD_SUFFIXES[head.type]}"
    elif config.family in HUGGINGFACE_FAMILIES:
        auto_class_name = HUGGINGFACE_FAMILIES[config.family].encoder_auto_class
    else:
        auto_class_name = "AutoModel"
    auto_class = getattr(transformers, auto_class_name)

    transformers_config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if head and head.labels and has_new_head:
        transformers_config.id2label = dict(enumerate(head.labels))
        transformers_config.problem_type = head.problem_type
    if not pretrained:
        return auto_class.from_config(transformers_config, dtype=torch.float32).eval()
    return _load_pretrained(auto_class, directory, transformers_config, has_new_head=has_new_head and head is not None)


def load_image_encoder(directory: Path, layer_count: int) -> Any:
    """Load the first `layer_count` layers of a vision transformer, or that many stages of a ResNet."""
    stored_settings = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False).to_dict()
    # transformers stores some of these settings under a name with a leading underscore.
    settings = {name: value for name, value in stored_settings.items() if name.lstrip("_") not in _STALE_IMAGE_SETTINGS}
    per_stage_names = [name for name in _PER_STAGE_IMAGE_SETTINGS if name in settings]
    for name in per_stage_names:
        settings[name] = settings[name][:layer_count]
    if not per_stage_names:
        settings["num_hidden_layers"] = layer_count
    transformers_config = transformers.AutoConfig.for_model(**settings)
    options = _IMAGE_MODEL_OPTIONS.get(transformers_config.model_type, {})
    return _load_pretrained(transformers.AutoModel, directory, transformers_config, has_new_head=False, **options)


def load_available_weights(
    auto_class: Any, directory: Path, transformers_config: Any, **options: Any
) -> tuple[Any, set[str]]:
    """Call `from_pretrained` in fp32.

    Returns:
        The model, and the names of its weights that are random because `directory` has none of the right size.

    Raises:
        StillhouseError: If a weight file cannot be read.
    """
    try:
        model, loading_info = auto_class.from_pretrained(
            directory,
            config=transformers_config,
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    except (SafetensorError, OSError) as error:
        raise StillhouseError(
            f"The weights in {directory} are corrupt ({error}). Copy or download them again."
        ) from error
    mismatched_names = [mismatch[0] for mismatch in loading_info["mismatched_keys"]]
    return model, {*loading_info["missing_keys"], *mismatched_names}


def _load_pretrained(
    auto_class: Any, directory: Path, transformers_config: Any, has_new_head: bool, **options: Any
) -> Any:
    """Load a model, and reject missing weights, which transformers would initialize randomly."""
    model, unloaded_names = load_available_weights(auto_class, directory, transformers_config, **options)
    for name in sorted(unloaded_names):
        # In a model with a head, backbone weights are prefixed, as in "bert.". The pooler counts as part of the head.
        is_backbone_weight = name.startswith(f"{model.base_model_prefix}.") and ".pooler." not in name
        is_optional = name.startswith("pooler.") or (has_new_head and not is_backbone_weight)
        if not is_optional:
            raise StillhouseError(
                f"{directory} has no weight {name} of the size that its config.json specifies. Save the model again."
            )
    return model.eval()


def build_transformers_inputs(rows: PackedSequences, model: Any) -> dict[str, Tensor]:
    """Return the keyword arguments, each [rows, max_length], that run the transformers `model` on `rows`."""
    inputs = {
        "input_ids": rows.pad_values(rows.tokens, model.config.pad_token_id or 0),
        "attention_mask": rows.build_attention_mask().astype(int),
    }
    if rows.token_type_ids.any():
        inputs["token_type_ids"] = rows.pad_values(rows.token_type_ids)
    return {name: torch.from_numpy(values).to(model.device) for name, values in inputs.items()}
