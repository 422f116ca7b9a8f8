import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.plain import compute_reference_relation_loss
from stages.models.batch import Batch
from stages.models.layers import triton_guard
from stages.objectives.losses import relation
from stages.objectives.losses.relation_tiling import estimate_shared_memory, select_block_size
from tests.helpers import tiny

# Shared memory per thread block, in bytes.
SM_86_LIMIT = 99 * 1024
SM_90_LIMIT = 227 * 1024


@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    head_count=st.sampled_from([1, 2, 4]),
    chunk_elements=st.sampled_from([1, 300, 2**18]),
    std=st.sampled_from([0.3, 3.0]),
)
def test_chunked_loss_equals_the_reference_in_value_and_gradient(lengths, head_count, chunk_elements, std):
    rows = tiny.generate_random_sequences(lengths)
    batch = Batch.from_sequences(rows, torch.device("cpu"), torch.float32)
    mask = torch.from_numpy(rows.build_attention_mask())
    torch.manual_seed(0)
    teacher = std * torch.randn(*mask.shape, 3 * 16)
    students = [(std * torch.randn(*mask.shape, 3 * width)).requires_grad_() for width in (16, 8)]
    flat_students = [student.flatten(0, 1) for student in students]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(relation.CHUNK_ELEMENTS, "cpu", chunk_elements)
        actual = relation.compute_relation_loss(teacher.flatten(0, 1), flat_students, batch, head_count)
    expected = sum(
        compute_reference_relation_loss(teacher.double(), student.double(), mask, head_count) for student in students
    )
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-4)
    actual_gradients = torch.autograd.grad(0.7 * actual, students)
    expected_gradients = torch.autograd.grad(0.7 * expected, students)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("max_length", "head_sizes", "limit", "expected"),
    [
        (30, (24, 12), SM_86_LIMIT, 32),
        (200, (24, 12), SM_86_LIMIT, 64),
        (200, (128, 128), SM_86_LIMIT, 32),
        (200, (192, 96), SM_86_LIMIT, None),
        (200, (192, 96), SM_90_LIMIT, 64),
        (200, (384, 192), SM_90_LIMIT, 32),
        (30, (768, 384), SM_90_LIMIT, None),
    ],
)
def test_block_size_is_the_largest_that_fits_in_shared_memory(max_length, head_sizes, limit, expected):
    assert select_block_size(max_length, *head_sizes, limit) == expected


@pytest.mark.parametrize(
    ("block_size", "head_sizes", "compiled_bytes"),
    [
        (64, (24, 12), 19_456),  # sm_86
        (64, (128, 128), 107_520),
        (32, (128, 128), 51_712),
        (64, (128, 128), 132_096),  # sm_90
        (64, (384, 192), 394_240),
        (32, (384, 192), 150_016),
    ],
)
def test_shared_memory_estimate_covers_what_triton_3_6_allocates(block_size, head_sizes, compiled_bytes):
    assert estimate_shared_memory(block_size, *head_sizes) >= compiled_bytes


@pytest.fixture
def messages(monkeypatch):
    """Send CPU tensors to the Triton path, and collect what it reports."""
    logged_messages = []
    monkeypatch.setattr(relation.RELATION_KERNELS, "supports_inputs", lambda inputs: True)
    monkeypatch.setattr(relation.RELATION_KERNELS, "failure_reason", None)
    monkeypatch.setattr(triton_guard.logger, "warning", logged_messages.append)
    return logged_messages


def replace_kernel_module(monkeypatch, run_relation_kernels):
    module = SimpleNamespace(run_relation_kernels=run_relation_kernels)
    monkeypatch.setitem(sys.modules, "stages.objectives.losses.relation_cuda", module)


def assert_packed_loss_equals_reference():
    rows = tiny.generate_random_sequences([5, 1, 9])
    batch = Batch.from_sequences(rows, torch.device("cpu"), torch.float32, packed=True)
    mask = torch.from_numpy(rows.build_attention_mask())
    torch.manual_seed(0)
    teacher = torch.randn(*mask.shape, 3 * 16)
    student = torch.randn(*mask.shape, 3 * 8, requires_grad=True)
    actual = relation.compute_relation_loss(teacher[mask], [student[mask]], batch, 2)
    expected = compute_reference_relation_loss(teacher, student, mask, 2)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, student), torch.autograd.grad(expected, student))


def test_a_build_failure_falls_back_and_is_reported_once(messages, monkeypatch):
    def fail_to_build(*arguments):
        raise RuntimeError("Failed to find C compiler.")

    replace_kernel_module(monkeypatch, fail_to_build)
    assert_packed_loss_equals_reference()
    assert_packed_loss_equals_reference()
    assert len(messages) == 1
    assert "Failed to find C compiler" in messages[0]


def test_missing_triton_falls_back(messages, monkeypatch):
    monkeypatch.delitem(sys.modules, "stages.objectives.losses.relation_cuda", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_packed_loss_equals_reference()
    assert "ModuleNotFoundError" in messages[0]


def test_heads_too_large_for_shared_memory_leave_the_kernels_enabled(messages, monkeypatch):
    replace_kernel_module(monkeypatch, lambda *arguments: None)
    assert_packed_loss_equals_reference()
    assert relation.RELATION_KERNELS.failure_reason is None
    assert messages == []


def test_running_out_of_memory_is_not_a_kernel_failure(messages, monkeypatch):
    def exhaust_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    replace_kernel_module(monkeypatch, exhaust_memory)
    with pytest.raises(torch.OutOfMemoryError):
        assert_packed_loss_equals_reference()
    assert messages == []
