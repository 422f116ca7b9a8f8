"""The `Architecture` of the elastic BERT encoder.

These models load, train and save without transformers, whose import would double a step's start-up time. The prune step
verifies the saved files against transformers.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from stages.config import ModelShape
from stages.core.io import JsonDict
from stages.data.sequences import IGNORE_INDEX, PackedSequences
from stages.model_config import HUGGINGFACE_HEAD_SUFFIXES, HeadConfig, ModelConfig
from stages.models.architectures.bert import ElasticEncoder, initialize_random_weights
from stages.models.architectures.bert_families import BERT_FAMILIES
from stages.models.architectures.encoder_architecture import EncoderArchitecture
from stages.models.architectures.interface import (
    ElasticArchitecture,
    InitializationContext,
    LoadRequest,
    compute_max_relative_difference,
)
from stages.models.base import EncoderModel
from stages.models.batch import Batch
from stages.models.bert_serialization import build_encoder_config, iterate_encoder_weights
from stages.models.initialization import head_fitting, least_squares
from stages.models.initialization.slicing import initialize_by_slicing
from stages.models.initialization.teacher_trace import sample_fisher_loss
from stages.models.weight_files import copy_stored_weight, read_model_weights, write_model_weights

# The lengths, in tokens, of the random rows on which `measure_subnet_difference` compares outputs.
VERIFICATION_ROW_LENGTHS = (3, 8, 21, 40)


class BertArchitecture(EncoderArchitecture[ElasticEncoder], ElasticArchitecture[ElasticEncoder]):
    """BERT, RoBERTa, XLM-RoBERTa and DistilBERT, and every encoder-only student."""

    @override
    def supports(self, config: ModelConfig) -> bool:
        return config.decoder is None and config.family in BERT_FAMILIES

    @override
    def load_weights(self, request: LoadRequest) -> ElasticEncoder:
        model = ElasticEncoder(request.config)
        if not request.pretrained:
            initialize_random_weights(model)
            return model
        initialize_random_weights(model.heads)  # type: ignore[arg-type]

        backbone_prefix = BERT_FAMILIES[request.config.family].backbone_prefix
        stored_weights = {}
        for name, tensor in read_model_weights(request.directory).items():
            # Checkpoints that were converted from TensorFlow call LayerNorm's parameters gamma and beta.
            modern_name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
            stored_weights[modern_name.removeprefix(backbone_prefix)] = tensor
        # Each `destination` is a view of the model's weights, so copying into it loads the model.
        for name, destination in iterate_encoder_weights(model, model.shapes[0]):
            stored_weight = stored_weights.get(name.removeprefix(backbone_prefix))
            if not _keeps_random_weight(request, name, is_stored=stored_weight is not None):
                copy_stored_weight(destination, stored_weight, name, request.directory, request.config)
        return model

    @override
    def save_weights(self, model: ElasticEncoder, shape: ModelShape, directory: Path) -> None:
        weights = iterate_encoder_weights(model, shape)
        head = model.config.head
        if head is None or head.type not in HUGGINGFACE_HEAD_SUFFIXES:  # transformers loads it as a bare encoder.
            backbone_prefix = BERT_FAMILIES[model.config.family].backbone_prefix
            weights = ((name.removeprefix(backbone_prefix), weight) for name, weight in weights)
        write_model_weights(weights, directory, model.config)

    @override
    def build_config(
        self, model: ElasticEncoder, shape: ModelShape, directory: Path, source_settings: JsonDict
    ) -> JsonDict:
        return build_encoder_config(model.config, shape, source_settings)

    @override
    def create_supernet(self, config: ModelConfig, shapes: Sequence[ModelShape]) -> ElasticEncoder:
        return ElasticEncoder(config, shapes)

    @override
    def initialize_student(self, student: ElasticEncoder, context: InitializationContext) -> None:
        teacher = context.teacher
        if not isinstance(teacher, EncoderModel):  # The initialization methods need an encoder-only teacher.
            return
        method = context.spec.round.init
        rows = context.sample_rows(least_squares.CALIBRATION_ROWS, least_squares.CALIBRATION_TOKENS)
        is_warm_start = bool(context.spec.start)
        if is_warm_start or method == "sliced":
            self._initialize_from_source(student, teacher, rows, context)
        elif method == "fitted":
            self._initialize_by_least_squares(student, teacher, rows, context)
        if context.relation_projections and context.relation_layer and method != "random":
            least_squares.fit_relation_projections(
                context.relation_projections, student.eval(), teacher, context.relation_layer, rows, context.dtype
            )

    def _initialize_by_least_squares(
        self, student: ElasticEncoder, teacher: EncoderModel, rows: PackedSequences, context: InitializationContext
    ) -> None:
        kind = context.kind
        fits_tokens = kind is not None and kind.capabilities.has_document_index
        fisher_sampler = None
        if kind and not kind.has_dynamic_masking:  # A masked LM has no logits on the unmasked `rows`.
            fisher_sampler = partial(sample_fisher_loss, kind, context.spec.round.temperature)
        least_squares.initialize_by_least_squares(student, teacher, rows, context.dtype, fits_tokens, fisher_sampler)

    def _initialize_from_source(
        self, student: ElasticEncoder, teacher: EncoderModel, rows: PackedSequences, context: InitializationContext
    ) -> None:
        """Slice the source model's weights, and fit the student's heads if the source has no head of their type."""
        source = context.load_source()
        assert isinstance(source, ElasticEncoder)
        initialize_by_slicing(student, source)
        student_head = student.config.head
        source_head = source.config.head
        if context.kind is None or student_head is None:
            return
        if source_head is not None and source_head.type == student_head.type:
            return
        if context.compares_logits:
            head_fitting.fit_heads_to_teacher(student.eval(), teacher, rows, context.dtype)
        else:
            self.initialize_new_head(student, context.kind, context.sample_rows, context.dtype)

    @override
    @torch.no_grad()
    def measure_subnet_difference(self, supernet: ElasticEncoder, shape: ModelShape, directory: Path) -> float:
        from stages.models import huggingface_loader  # Importing transformers is slow.

        head = supernet.config.head
        rows = _generate_verification_rows(supernet.config)
        batch = Batch.from_sequences(rows, torch.device("cpu"), torch.float32)
        subnet_outputs = supernet(batch, [shape], logits=bool(head), states=True)
        saved_model = huggingface_loader.load_transformers_model(directory)
        saved_inputs = huggingface_loader.build_transformers_inputs(rows, saved_model)
        saved_outputs = saved_model(**saved_inputs, output_hidden_states=True)

        subnet_states = batch.remove_padding(subnet_outputs.states[shape])
        saved_states = batch.remove_padding(saved_outputs.hidden_states[-1].flatten(0, 1))
        output_pairs = [(subnet_states, saved_states)]
        if head and head.type == "embedding":
            # transformers does not run the pooling and dense modules, so verify only that their files load correctly.
            reloaded_model = self.load_model(LoadRequest.from_directory(directory)).eval()
            reloaded_embeddings = reloaded_model(batch).logits[reloaded_model.shapes[0]]
            output_pairs.append((subnet_outputs.logits[shape], reloaded_embeddings))
        elif head:
            output_pairs.append(_align_logits(subnet_outputs.logits[shape], saved_outputs, batch, head))
        return compute_max_relative_difference(output_pairs)


def _keeps_random_weight(request: LoadRequest, name: str, is_stored: bool) -> bool:
    """Return whether the weight `name` keeps its random initialization instead of being read from the directory."""
    family = BERT_FAMILIES[request.config.family]
    head_type = request.config.head.type if request.config.head else None
    if name.startswith(f"{family.pooler}."):  # A checkpoint may omit the pooler, unless its sequence head is loaded.
        is_required = head_type == "sequence" and not request.has_new_head
        return not is_stored and not is_required
    if name.startswith(family.backbone_prefix) or not request.has_new_head:
        return False
    # A checkpoint that was saved under another class name may still contain its vocabulary head.
    is_reusable = is_stored and head_type == "vocabulary"
    return not is_reusable


def _generate_verification_rows(config: ModelConfig) -> PackedSequences:
    """Return random rows of several lengths, tagged at every fourth position so that a vocabulary head has outputs."""
    generator = np.random.default_rng(0)
    lengths = np.minimum(VERIFICATION_ROW_LENGTHS, config.max_position_embeddings)
    token_count = lengths.sum()
    token_type_ids = generator.integers(max(1, config.type_vocab_size), size=token_count, dtype=np.uint8)
    tokens = generator.integers(config.vocab_size, size=token_count)
    is_tagged = np.arange(token_count) % 4 == 0
    tags = np.where(is_tagged, 0, IGNORE_INDEX)
    return PackedSequences.from_arrays(tokens, lengths, token_type_ids=token_type_ids, tags=tags)


def _align_logits(subnet_logits: Tensor, saved_outputs: Any, batch: Batch, head: HeadConfig) -> tuple[Tensor, Tensor]:
    """Return the subnet's logits and those in the transformers output `saved_outputs`, in the same layout."""
    if head.type == "span":
        saved_logits = torch.stack([saved_outputs.start_logits, saved_outputs.end_logits], -1)
    else:
        saved_logits = saved_outputs.logits
    if head.type == "vocabulary":
        return subnet_logits, saved_logits.flatten(0, 1)[batch.tagged_indices]
    if head.is_token_level:
        return batch.remove_padding(subnet_logits), batch.remove_padding(saved_logits.flatten(0, 1))
    return subnet_logits, saved_logits
