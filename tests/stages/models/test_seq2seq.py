"""The elastic encoder-decoder against transformers: losses, generation, initialization and ONNX."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from stages.config import ModelShape
from stages.data.sequences import PackedSequences
from stages.export.onnx.graph_writers import write_graph
from stages.export.onnx.session import open_session
from stages.models import serialization
from stages.models.architectures.incremental_decoder import ElasticDecoder
from stages.models.architectures.seq2seq import ElasticSeq2Seq
from stages.models.generation import generate_or_score_rows
from stages.models.huggingface_loader import load_transformers_model
from stages.models.initialization.seq2seq_transfer import initialize_seq2seq_student
from stages.objectives.supervised import LabelLoss
from stages.tasks import create_task_kind
from tests.helpers import tiny
from tests.helpers.model_checks import SEQ2SEQ_SEQUENCES

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=["t5", "untied t5", "bart"])
def model_directory(request, tmp_path_factory):
    return tiny.save_seq2seq_model(tmp_path_factory.mktemp("model"), request.param)


def build_reference_inputs(rows):
    source, target = rows.split_source_target()
    inputs = {
        "input_ids": source.pad_values(source.tokens),
        "attention_mask": source.build_attention_mask().astype(int),
    }
    if len(target.tokens):
        inputs["labels"] = target.pad_values(target.tokens, -100)
    return {name: torch.from_numpy(values) for name, values in inputs.items()}


def compute_logits(model, shape=None):
    batch = model.build_batch(SEQ2SEQ_SEQUENCES, CPU, torch.float32)
    return model(batch).logits[shape or model.shapes[0]]


def run_elastic_decoder(model, rows, kind):
    create_decoder = partial(ElasticDecoder, model, model.shapes[0], torch.float32)
    return generate_or_score_rows(create_decoder, rows, kind, model.config.head)


def truncate_after_token(tokens, token_id):
    if token_id not in tokens:
        return tokens
    return tokens[: tokens.index(token_id) + 1]


@pytest.mark.parametrize("packed", [True, False])
def test_loss_and_gradient_match_transformers_for_packed_and_padded_batches(model_directory, packed):
    model = serialization.load_model(model_directory)
    reference = load_transformers_model(model_directory)
    model.set_trainable_tokens(np.arange(model.config.vocab_size))
    batch = model.build_batch(SEQ2SEQ_SEQUENCES, CPU, torch.float32, packed)
    position_count = len(batch.tokens) + len(batch.decoder_batch.tokens)
    assert (position_count == len(SEQ2SEQ_SEQUENCES.tokens)) == packed

    label_loss = LabelLoss(create_task_kind({"kind": "text2text", "label_smoothing": 0.1}))
    summed_loss = label_loss(list(model(batch).logits.values()), batch)["labels"]
    actual_loss = summed_loss / label_loss.count_loss_items(SEQ2SEQ_SEQUENCES)["labels"]
    inputs = build_reference_inputs(SEQ2SEQ_SEQUENCES)
    reference_logits = reference(**inputs).logits
    expected_loss = torch.nn.functional.cross_entropy(reference_logits.mT, inputs["labels"], label_smoothing=0.1)
    (actual_loss + expected_loss).backward()
    torch.testing.assert_close(actual_loss, expected_loss)
    expected_gradient = reference.get_input_embeddings().weight.grad
    torch.testing.assert_close(model.words.rows.grad[5:], expected_gradient[5:], atol=1e-5, rtol=1e-3)
    assert model.count_parameters() - model.words.rows.numel() == reference.num_parameters()


def test_attention_probabilities_match_transformers(model_directory):
    model = serialization.load_model(model_directory)
    reference = load_transformers_model(model_directory)
    reference.set_attn_implementation("eager")
    for stack in (reference.get_encoder(), reference.get_decoder()):
        stack.config._attn_implementation = "eager"
    reference_outputs = reference(**build_reference_inputs(SEQ2SEQ_SEQUENCES), output_attentions=True)
    batch = model.build_batch(SEQ2SEQ_SEQUENCES, CPU, torch.float32)
    features_by_side = model(batch, features=True).features[model.shapes[0]]
    for side, feature, expected_by_layer in (
        ("encoder", "attention", reference_outputs.encoder_attentions),
        ("decoder", "attention", reference_outputs.decoder_attentions),
        ("decoder", "cross_attention", reference_outputs.cross_attentions),
    ):
        features = features_by_side[side]
        pair_mask = features.get_pair_mask(feature)[:, None]
        actual = features.compute_attention_scores(feature, 2).masked_fill(~pair_mask, -1e9).softmax(-1)
        torch.testing.assert_close(actual * pair_mask, expected_by_layer[1] * pair_mask, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beams": 3, "length_penalty": 0.7},
        {"beams": 2, "no_repeat_ngram": 2, "min_length": 6},
        {"no_repeat_ngram": 1},
    ],
)
def test_generation_in_torch_and_onnx_matches_transformers(model_directory, tmp_path, settings):
    model = serialization.load_model(model_directory).eval()
    rows = tiny.generate_random_sequences([5, 12, 8, 3])
    kind = create_task_kind({"kind": "text2text", "generation": {"max_length": 12, **settings}})
    serialization.save_pretrained_model(
        model, model.shapes[0], tmp_path, model_directory, model_directory, kind.serialized_config
    )
    padded_outputs = load_transformers_model(tmp_path).generate(**build_reference_inputs(rows))[:, 1:].tolist()
    expected = [truncate_after_token(tokens, model.config.head.eos_token_id) for tokens in padded_outputs]

    with torch.no_grad():
        torch_outputs = run_elastic_decoder(model, rows, kind)
    assert [tokens.tolist() for tokens in torch_outputs] == expected
    write_graph(model, tmp_path / "model.onnx", False, False)
    onnx_outputs = open_session(tmp_path / "model.onnx").compute_outputs(rows, 3, kind, model.config.head)
    assert [tokens.tolist() for tokens in onnx_outputs] == expected


@torch.no_grad()
def test_choices_are_scored_by_their_log_likelihood(model_directory, tmp_path):
    model = serialization.load_model(model_directory).eval()
    reference = load_transformers_model(model_directory)
    rows = PackedSequences.concatenate([SEQ2SEQ_SEQUENCES, SEQ2SEQ_SEQUENCES.take(slice(1))])
    expected = []
    for index in range(len(rows)):
        row = rows.take([index])
        target_length = row.token_type_ids.sum()
        expected.append(-reference(**build_reference_inputs(row)).loss * target_length)

    kind = create_task_kind({"kind": "text2text"})
    torch_scores = run_elastic_decoder(model, rows, kind)
    np.testing.assert_allclose(np.concatenate(torch_scores), expected, rtol=1e-4)
    for int8, tolerance in ((False, 1e-4), (True, 0.1)):
        write_graph(model, tmp_path / "model.onnx", int8, False)
        onnx_scores = open_session(tmp_path / "model.onnx").compute_outputs(rows, 4, kind, model.config.head)
        np.testing.assert_allclose(np.concatenate(onnx_scores), expected, rtol=tolerance)


@torch.no_grad()
def test_an_initialized_supernet_matches_its_teacher_and_its_extracted_subnets(model_directory, tmp_path):
    teacher = serialization.load_model(model_directory)
    grid = [ModelShape(*sizes) for sizes in itertools.product((3, 1), (48, 32), (2, 1))]
    student = ElasticSeq2Seq.create_student(teacher.config, grid, untied=teacher.family.unties_narrow_students)
    initialize_seq2seq_student(student, teacher, [teacher.build_batch(SEQ2SEQ_SEQUENCES, CPU, torch.float32)])
    torch.testing.assert_close(compute_logits(student), compute_logits(teacher), atol=1e-3, rtol=1e-3)

    serialization.save_supernet(student, tmp_path / "supernet", model_directory)
    supernet = serialization.load_supernet(tmp_path / "supernet")
    _, target_rows = SEQ2SEQ_SEQUENCES.split_source_target()
    for shape in grid:
        subnet_directory = tmp_path / str(shape)
        serialization.save_pretrained_model(supernet, shape, subnet_directory, model_directory, model_directory)
        padded_logits = load_transformers_model(subnet_directory)(**build_reference_inputs(SEQ2SEQ_SEQUENCES)).logits
        expected = padded_logits[target_rows.build_attention_mask()]
        torch.testing.assert_close(compute_logits(student, shape), expected, atol=1e-4, rtol=1e-4)
