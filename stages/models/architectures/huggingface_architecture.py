"""The `Architecture` of encoders that run through transformers. They can be teachers, but not students."""

import json
from dataclasses import replace
from pathlib import Path

from typing_extensions import override

from stages.config import ModelShape
from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.model_config import HeadConfig, ModelConfig
from stages.models.architectures.encoder_architecture import EncoderArchitecture
from stages.models.architectures.huggingface import HuggingFaceEncoder
from stages.models.architectures.huggingface_families import HUGGINGFACE_FAMILIES
from stages.models.architectures.interface import LoadRequest
from stages.tasks import Kind


class HuggingFaceArchitecture(EncoderArchitecture[HuggingFaceEncoder]):
    """The families of `HUGGINGFACE_FAMILIES`, including T5 when only its encoder is used."""

    @override
    def supports(self, config: ModelConfig) -> bool:
        return config.decoder is None and config.family in HUGGINGFACE_FAMILIES

    @override
    def load_weights(self, request: LoadRequest) -> HuggingFaceEncoder:
        return HuggingFaceEncoder(request.config, request.directory, request.has_new_head, request.pretrained)

    @override
    def save_weights(self, model: HuggingFaceEncoder, shape: ModelShape, directory: Path) -> None:
        model.stock.save_pretrained(directory)

    @override
    def build_config(
        self, model: HuggingFaceEncoder, shape: ModelShape, directory: Path, source_settings: JsonDict
    ) -> JsonDict:
        return json.loads((directory / "config.json").read_bytes())  # `save_pretrained` has written it.

    @override
    def configure_head(self, config: ModelConfig, kind: Kind, head: HeadConfig, pooling: str | None) -> HeadConfig:
        is_encoder_decoder = HUGGINGFACE_FAMILIES[config.family].is_encoder_decoder
        if is_encoder_decoder and head.type == "sequence":
            # stillhouse implements this head instead of transformers, so its pooling is configurable.
            return replace(head, pooling=_select_pooling(config.head, kind, head, pooling))
        head = super().configure_head(config, kind, head, pooling)
        if is_encoder_decoder and head.type == "vocabulary":
            raise StillhouseError("T5's encoder has no masked language modeling head. Use a teacher such as BERT.")
        return head


def _select_pooling(stored_head: HeadConfig | None, kind: Kind, head: HeadConfig, requested_pooling: str | None) -> str:
    """Return `requested_pooling`, or else that of a stored head with the same labels, or else the task's default."""
    if requested_pooling == "span" and not kind.has_entity_spans:
        raise StillhouseError("`teacher.pooling: span` needs a subject and an object. Use `first` or `mean`.")
    if requested_pooling:
        return requested_pooling
    if stored_head and stored_head.type == head.type and stored_head.labels == head.labels:
        return stored_head.pooling
    return "span" if kind.has_entity_spans else "mean"
