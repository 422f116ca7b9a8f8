"""Building a vision-language model from a pretrained encoder-decoder and a pretrained image encoder."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from stages.model_config import LOCATION_TOKEN_COUNT, VisionConfig
from stages.models.architectures.seq2seq import ElasticSeq2Seq
from stages.models.architectures.vision import ImageEmbedding


def _add_location_rows(table: Tensor, location_embeddings: Tensor, first_location_id: int) -> Tensor:
    """Return `table` [vocabulary, hidden] with `LOCATION_TOKEN_COUNT` more rows.

    `location_embeddings` [locations, hidden] are scaled and shifted by the table's standard deviation and mean, and
    written from row `first_location_id`. That row already exists if `table` is padded beyond the vocabulary.
    """
    mean = table.mean(0)
    std = (table - mean).std()
    extended_table = torch.cat([table, mean.expand(LOCATION_TOKEN_COUNT, -1)])
    extended_table[first_location_id : first_location_id + LOCATION_TOKEN_COUNT] = mean + location_embeddings * std
    return extended_table


@torch.no_grad()
def add_image_embedding(
    model: ElasticSeq2Seq, encoder_directory: Path, config: VisionConfig, first_location_id: int
) -> None:
    """Add an image encoder, its projection and the location tokens to `model`, in place.

    Args:
        model: A text-only encoder-decoder.
        encoder_directory: The Hugging Face directory of the image encoder.
        config: The image encoder's settings.
        first_location_id: The tokenizer's ID of the first location token.
    """
    hidden_size = model.config.hidden_size
    model.config = replace(model.config, vision=config, vocab_size=model.config.vocab_size + LOCATION_TOKEN_COUNT)
    model.vision = ImageEmbedding(encoder_directory, config, hidden_size)
    embedding_std = model.scale_embeddings(model.words.table, hidden_size).std().item()
    location_embeddings = model.vision.initialize_weights(embedding_std)
    model.words.table = _add_location_rows(model.words.table, location_embeddings, first_location_id)
    model.final_bias = torch.cat([model.final_bias, model.final_bias.new_zeros(LOCATION_TOKEN_COUNT)])
    if model.output:
        output_weight = _add_location_rows(model.output.weight[0], location_embeddings, first_location_id)
        model.output.weight.data = output_weight[None]
        model.output.bias.data = torch.zeros(1, model.config.vocab_size)
