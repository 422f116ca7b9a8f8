import os
import subprocess
import sys

import pytest
import torch

from benchmarks.plain import compute_reference_relation_loss
from stages.config.launch import PARALLELISM_ENV_VAR
from stages.models import serialization
from stages.models.batch import Batch, StaticShape
from stages.objectives.losses.relation import RELATION_KERNELS, compute_relation_loss
from stages.steps import distill
from stages.training.prefetch import prefetch_batches
from stages.training.state import StepContext
from tests.helpers import task_data, tiny
from tests.helpers.model_checks import assert_packed_attention_equals_plain_attention, assert_t5_fp16_matches_fp32
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.task_params import configure_text2text_task

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def forbid_kernel_failure(device, monkeypatch):
    """The fallback gives the same results, so it would hide a broken Triton kernel."""
    monkeypatch.setattr(RELATION_KERNELS, "failure_reason", None)
    yield
    assert RELATION_KERNELS.failure_reason is None


@pytest.fixture
def project(project, monkeypatch):
    """Train eagerly. `test_cuda_graphs.py` covers the default executor."""
    monkeypatch.setenv(PARALLELISM_ENV_VAR, '{"cuda_graphs": false}')
    project.params["launch"] = project.params.get("launch", {}) | {"cuda_graphs": False}
    return project


def generate_random_qkv(batch_shape, head_size, dtype):
    # A token's score with itself grows as sqrt(head_size). Unscaled, large heads give one-hot maps and no gradient.
    scale = (16 / head_size) ** 0.25
    qkv = torch.randn(*batch_shape, 3 * 4 * head_size, device=CUDA)
    return (qkv * scale).to(dtype)


def assert_relation_loss_equals_reference(lengths, dtype, head_sizes):
    """`head_sizes` are the teacher's and the student's, for four relation heads."""
    rows = tiny.generate_random_sequences(lengths)
    batch = Batch.from_sequences(rows, CUDA, dtype).to(CUDA)
    mask = torch.from_numpy(rows.build_attention_mask()).cuda()
    torch.manual_seed(0)
    teacher_head_size, student_head_size = head_sizes
    teacher = generate_random_qkv(mask.shape, teacher_head_size, dtype)
    student = generate_random_qkv(mask.shape, student_head_size, dtype)
    packed = student[mask].requires_grad_()
    padded = student.float().requires_grad_()
    actual = compute_relation_loss(teacher[mask], [packed], batch, 4)
    expected = compute_reference_relation_loss(teacher.float(), padded, mask, 4)
    (actual + expected).backward()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(packed.grad.float(), padded.grad[mask], rtol=0.03, atol=0.01 * padded.grad.abs().max())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lengths", [[1, 7, 30], [200, 64, 65, 3]])
def test_packed_relation_loss_equals_the_reference(lengths, dtype):
    assert_relation_loss_equals_reference(lengths, dtype, (24, 12))


def test_static_shape_relation_loss_equals_the_reference():
    rows = tiny.generate_random_sequences([1, 7, 70])
    batch = Batch.from_static_shape(rows, StaticShape(4, 96), torch.bfloat16).to(CUDA)
    mask = batch.attention_mask
    torch.manual_seed(0)
    teacher = generate_random_qkv(mask.shape, 24, torch.bfloat16)
    student = generate_random_qkv(mask.shape, 12, torch.bfloat16).requires_grad_()
    reference = student.detach().float().requires_grad_()
    actual = compute_relation_loss(teacher.flatten(0, 1), [student.flatten(0, 1)], batch, 4)
    expected = compute_reference_relation_loss(teacher[:3].float(), reference[:3], mask[:3], 4)
    (actual + expected).backward()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(student.grad.float(), reference.grad, rtol=0.03, atol=0.01 * reference.grad.abs().max())


@pytest.mark.parametrize("head_sizes", [(128, 128), (192, 96), (384, 192), (768, 384)])
def test_large_relation_heads_equal_the_reference(head_sizes):
    """On an H100 these take blocks of 64, 64 and 32 tokens, and then the padded fallback."""
    assert_relation_loss_equals_reference([200, 64, 65, 3], torch.bfloat16, head_sizes)


def test_relation_loss_falls_back_without_a_c_compiler(tmp_path):
    """A new process with an empty cache, so that Triton has to build its launcher."""
    script = (
        "import torch\n"
        "from tests.gpu.test_cuda import assert_relation_loss_equals_reference\n"
        "for dtype in (torch.bfloat16, torch.float16):\n"
        "    assert_relation_loss_equals_reference([200, 64, 65, 3], dtype, (24, 12))\n"
    )
    environment = os.environ | {"CC": str(tmp_path / "missing-cc"), "TRITON_CACHE_DIR": str(tmp_path), "RANK": "0"}
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=REPOSITORY_ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("Triton kernels failed") == 1, result.stdout


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_size", [26, 64, 200, 260, 264])
def test_packed_attention_supports_any_head_size(head_size, dtype):
    assert_packed_attention_equals_plain_attention(CUDA, dtype, head_size, tolerance=0.02)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("encoder_only", [False, True])
def test_t5_does_not_overflow_in_fp16(tmp_path, encoder_only, frozen):
    assert_t5_fp16_matches_fp32(tmp_path, CUDA, encoder_only, frozen)


def test_unpadded_attention_equals_padded(tmp_path):
    model = serialization.load_model(tiny.save_model(tmp_path, labels=["a", "b"])).cuda().eval()
    rows = tiny.generate_random_sequences([3, 40, 17])
    packed = Batch.from_sequences(rows, CUDA, torch.bfloat16).to(CUDA)
    padded = Batch.from_sequences(rows, CUDA, torch.float32).to(CUDA)
    assert packed.is_packed
    assert not padded.is_packed
    torch.testing.assert_close(model(packed).logits, model(padded).logits, rtol=0.05, atol=0.05)


def test_a_step_never_synchronizes_the_device(project):
    project.params["distill"] = [project.params["distill"][1] | {"precision": "bf16", "losses": {"relation": 1}}]
    project.run("teacher")
    trainer = distill.build_trainer(project.create_plan().steps["distill-1"].spec, project.directory)
    trainer.objective.initialize_weights()
    executor = trainer.executor
    batches = prefetch_batches(trainer.prepare_step, range(6), trainer.distributed.device)
    executor.run_step(next(batches), StepContext(0, total_steps=6, lr=1e-4))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step, batch in enumerate(batches, 1):
            assert batch.micro_batches[0].tokens.is_pinned()
            executor.run_step(batch, StepContext(step, total_steps=6, lr=1e-4))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert executor.is_loss_finite


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_pipeline_learns(project, precision):
    for settings in [project.params["teacher"], *project.params["distill"]]:
        settings["precision"] = precision
    project.params["teacher"]["steps"] = 150
    project.run()
    assert project.read_json("evaluate/report.json")["students"]["2x32"]["test"]["accuracy"] > 0.9


def test_the_luigi_command_trains_without_a_task(project):
    project.params |= {"task": None, "corpus": "corpus.txt"}
    project.params["distill"] = [project.params["distill"][1] | {"precision": "auto"}]
    result = project.run_luigi("Distill")
    assert result.returncode == 0, result.stdout
    assert project.read_json("distill-1/result.json")["steps"] == 24


@pytest.mark.parametrize("name", ["tagging", "extractive_qa", "embedding", "mlm"])
def test_token_level_heads_learn_from_packed_batches(project, name):
    task_data.configure_task(project, name)
    for settings in [project.params["teacher"], *project.params["distill"]]:
        settings["precision"] = "bf16"
    project.run()
    report = project.read_json("evaluate/report.json")
    assert report["students"]["2x32"]["test"][report["metric"]] > 0.6


def test_an_encoder_decoder_learns(project):
    configure_text2text_task(project)
    project.params["task"]["metric"] = "exact_match"
    for settings in [project.params["teacher"], *project.params["distill"]]:
        settings["precision"] = "bf16"
    project.run()
    assert project.read_json("evaluate/report.json")["students"]["2+2x48"]["test"]["exact_match"] > 0.6
