"""The operations that all encoder-only architectures share."""

from typing import TypeVar

import torch
from torch import Tensor
from typing_extensions import override

from stages.models.architectures.bert import ElasticEncoder
from stages.models.architectures.interface import Architecture, RowSampler, StudentRequest
from stages.models.base import EncoderModel
from stages.models.initialization import linear_probe
from stages.tasks import Kind

EncoderT = TypeVar("EncoderT", bound=EncoderModel)


class EncoderArchitecture(Architecture[EncoderT]):
    """An encoder-only architecture. Its students are elastic BERT models, and its new heads start as linear probes."""

    @override
    def initialize_new_head(self, model: EncoderT, kind: Kind, sample_rows: RowSampler, dtype: torch.dtype) -> None:
        rows = sample_rows(linear_probe.PROBE_ROWS, linear_probe.PROBE_TOKENS)
        linear_probe.fit_linear_probe(model, kind, rows, dtype)

    @override
    def get_augmentation_embeddings(self, model: EncoderT) -> Tensor:
        token_embeddings, _, _ = model.get_embedding_tables()
        return token_embeddings

    @override
    def create_student(self, request: StudentRequest) -> ElasticEncoder:
        shapes = request.spec.round.shapes
        is_warm_start = request.spec.start is not None
        keeps_hidden_size = request.source_config.hidden_size == shapes[0].hidden_size
        return ElasticEncoder.create_student(
            request.source_config,
            shapes,
            request.head,
            request.max_length,
            keep_feed_forward_ratio=is_warm_start and keeps_hidden_size,
        )
