from functools import partial

import pytest
import torch

from stages.models import serialization
from stages.models.batch import Batch
from stages.models.initialization.calibration import CalibrationSet
from stages.models.initialization.teacher_trace import TeacherTrace, sample_fisher_loss
from stages.tasks import create_task_kind
from tests.helpers import tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize(("multi_label", "loss_scale"), [(False, 4.0), (True, 1.0)])
def test_the_covariance_of_the_sampled_gradient_is_the_hessian_of_the_logit_loss(multi_label, loss_scale):
    torch.manual_seed(0)
    kind = create_task_kind({"kind": "classification", "multi_label": multi_label})
    temperature = 2.0
    sample_count = 50_000
    logits = torch.tensor([[3.0, 0.0, -2.0]])
    repeated_logits = logits.repeat(sample_count, 1).requires_grad_()
    batch = Batch.from_sequences(tiny.generate_random_sequences([4]), CPU, torch.float32)
    (gradients,) = torch.autograd.grad(sample_fisher_loss(kind, temperature, repeated_logits, batch), repeated_logits)

    def compute_divergence(student_logits):
        return kind.compute_logit_loss(student_logits[None], logits, temperature).sum() / loss_scale

    hessian = torch.autograd.functional.hessian(compute_divergence, logits[0])
    torch.testing.assert_close(gradients.T @ gradients / sample_count, hessian, atol=2e-3, rtol=0.02)


@pytest.mark.parametrize(("has_task", "expected_rank"), [(True, -1), (False, 0)])
def test_a_head_and_a_neuron_that_add_variance_but_change_no_logit_rank_last_for_a_task(
    tmp_path, has_task, expected_rank
):
    torch.manual_seed(0)
    teacher = serialization.load_model(tiny.save_model(tmp_path, labels=["a", "b", "c"])).freeze(torch.float32)
    layer = teacher.layers[0]
    # Head 0 and neuron 0 add the same value to every channel, which LayerNorm subtracts again.
    layer.mix.weight[0, :, : teacher.head_size] = 5
    layer.contract.weight[0, :, 0] = 5
    rows = tiny.generate_random_sequences([5, 9, 12, 20] * 4)
    calibration_set = CalibrationSet(rows, CPU, torch.float32, uses_first_token_only=True)
    sampler = partial(sample_fisher_loss, create_task_kind({"kind": "classification"}), 3.0) if has_task else None

    trace = TeacherTrace(teacher, calibration_set, [0], sampler)

    assert trace.head_order[0][expected_rank] == 0
    assert trace.neuron_order[0][expected_rank] == 0
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert not any(state.requires_grad for state in trace.states)
