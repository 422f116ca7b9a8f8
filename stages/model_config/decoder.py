"""The decoder of an encoder-decoder model, and the generation settings that are saved with it."""

from dataclasses import dataclass
from pathlib import Path

from stages.config import GenerationConfig
from stages.config.sentence_model import read_optional_json
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.model_config.files import GENERATION_FILE


@dataclass(frozen=True)
class DecoderConfig:
    """The settings that an encoder-decoder has in addition to those of its encoder.

    Attributes:
        num_layers: The number of decoder layers.
        scale_embedding: Whether token embeddings are multiplied by the square root of the hidden size.
        scale_outputs: Whether the final hidden states are divided by the square root of the hidden size.
        num_relative_buckets: The number of T5's relative position buckets, or 0 for absolute positions.
        max_relative_distance: The distance from which all positions fall into the last bucket.
        tie_word_embeddings: Whether the output matrix is the embedding matrix. It is determined from the weights.
    """

    num_layers: int
    scale_embedding: bool
    scale_outputs: bool
    num_relative_buckets: int
    max_relative_distance: int
    tie_word_embeddings: bool = True


def _read_transformers_generation_settings(directory: Path) -> JsonDict:
    """Translate generation_config.json into the fields of `GenerationConfig`."""
    stored_settings = read_optional_json(directory / GENERATION_FILE)
    settings = {
        "beams": stored_settings.get("num_beams"),
        "no_repeat_ngram": stored_settings.get("no_repeat_ngram_size"),
        "length_penalty": stored_settings.get("length_penalty"),
    }
    for bound in ("min", "max"):
        new_token_count = stored_settings.get(f"{bound}_new_tokens")
        total_length = stored_settings.get(f"{bound}_length")
        if new_token_count is None and total_length:
            new_token_count = total_length - 1  # transformers' lengths include the decoder's start token.
        settings[f"{bound}_length"] = new_token_count
    return settings


def read_generation_config(directory: Path, raw_config: JsonDict) -> GenerationConfig | None:
    """Return the decoding settings that the model was saved with, or None if all are at their defaults.

    `raw_config` is the content of config.json in `directory`. It holds the settings of a model that stillhouse saved.
    """
    if "stillhouse" in raw_config:
        settings = raw_config["stillhouse"].get("generation") or {}
    else:
        settings = _read_transformers_generation_settings(directory)
    settings = {name: value for name, value in settings.items() if value is not None}
    try:
        generation = GenerationConfig(**settings)
    except ValueError as error:
        raise StillhouseError(
            f"{directory / GENERATION_FILE} has a setting out of range. Correct it: {error}"
        ) from error
    if generation == GenerationConfig():
        return None
    return generation
