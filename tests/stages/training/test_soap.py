import math

import pytest
import torch

from stages.config import DistillationConfig, TrainingConfig
from stages.core.errors import StillhouseError
from stages.distributed.context import init_distributed
from stages.model_config import ModelConfig
from stages.models.layers.elastic import ElasticLinear
from stages.steps import distill
from stages.training import soap
from stages.training.callbacks.base import Callback
from stages.training.optimizer import SOAP_MATRIX_LR_FACTOR, FlatGradientOptimizer
from stages.training.recipes import apply_distillation_defaults
from tests.helpers.process_group import prepare_step, run_ranks

LR = 0.01


def create_optimizer(layer, name="soap", dtype=torch.float32, weight_decay=0.1):
    settings = TrainingConfig(optimizer=name, max_grad_norm=0, weight_decay=weight_decay)
    return FlatGradientOptimizer(torch.nn.Sequential(layer), settings, dtype, init_distributed(), 1)


def compute_plain_soap_weight(weight, gradients, rotated_sides):
    """Return the weight after SOAP's updates, with the first moment kept in the original basis as in the paper."""
    beta1, beta2 = soap.BETAS
    covariances = [torch.zeros(size, size) for size in weight.shape]
    bases = [torch.eye(size) for size in weight.shape]
    lr = LR * SOAP_MATRIX_LR_FACTOR
    for index, gradient in enumerate(gradients):
        if index and soap.is_eigenbasis_due(index):
            for side in rotated_sides:
                bases[side] = soap.compute_eigenbasis(covariances[side])
        if index in (0, soap.FIRST_EIGENBASIS_UPDATE):
            momentum = torch.zeros_like(weight)
            variance = torch.zeros_like(weight)
            moment_count = 0
        moment_count += 1
        if index:
            covariances[0] = soap.COVARIANCE_DECAY * covariances[0] + gradient @ gradient.T
            covariances[1] = soap.COVARIANCE_DECAY * covariances[1] + gradient.T @ gradient
        momentum = beta1 * momentum + (1 - beta1) * gradient
        variance = beta2 * variance + (1 - beta2) * (bases[0].T @ gradient @ bases[1]) ** 2
        rotated_momentum = bases[0].T @ momentum @ bases[1] / (1 - beta1**moment_count)
        rotated_update = rotated_momentum / ((variance / (1 - beta2**moment_count)).sqrt() + 1e-8)
        weight = weight * (1 - lr * 0.1) - lr * bases[0] @ rotated_update @ bases[1].T
    return weight


@pytest.mark.parametrize(
    ("input_size", "output_size", "part_count", "rotated_sides"), [(4, 4, 1, [0, 1]), (4, 4, 3, [1]), (9, 3, 1, [0])]
)
def test_hooks_equal_plain_soap(monkeypatch, input_size, output_size, part_count, rotated_sides):
    monkeypatch.setattr(soap, "MAX_LARGER_SIDE", 0)
    torch.manual_seed(0)
    layer = ElasticLinear(input_size, output_size, part_count)
    torch.nn.init.normal_(layer.weight)
    gradients = torch.randn(50, part_count * output_size, input_size)
    expected = compute_plain_soap_weight(layer.weight.detach().flatten(0, 1), gradients, rotated_sides)
    optimizer = create_optimizer(layer)
    for gradient in gradients:
        optimizer.update_preconditioner()
        layer.weight.grad.copy_(gradient.view_as(layer.weight))
        optimizer.step(LR)
    torch.testing.assert_close(layer.weight.detach().flatten(0, 1), expected, atol=1e-4, rtol=0)


def test_soap_solves_an_ill_conditioned_regression_that_adamw_does_not():
    def train(name):
        torch.manual_seed(0)
        mixing = torch.logspace(0, -3, 16)[:, None] * torch.linalg.qr(torch.randn(16, 16)).Q
        inputs = torch.randn(256, 16) @ mixing
        targets = inputs @ (0.1 * torch.randn(16, 16))
        layer = torch.nn.Linear(16, 16, bias=False)
        optimizer = create_optimizer(layer, name, weight_decay=0)
        for step in range(100):
            optimizer.update_preconditioner()
            optimizer.buffer.zero_()
            loss = (layer(inputs) - targets).square().mean()
            loss.backward()
            lr_factor = SOAP_MATRIX_LR_FACTOR if name == "adamw" else 1
            optimizer.step(LR * lr_factor * (1 - step / 100))
        return loss.item()

    assert train("soap") < train("adamw") / 3


def test_an_fp16_overflow_leaves_the_weights_and_the_covariances_finite():
    layer = torch.nn.Linear(2, 2)
    optimizer = create_optimizer(layer, dtype=torch.float16)
    for value in (1e4, math.inf, 1e4, math.nan, 1e4, 1e4):
        optimizer.update_preconditioner()
        optimizer.gradients.fill_(value)
        optimizer.step(LR)
    assert optimizer.update_count == 4
    assert all(tensor.isfinite().all() for tensor in [layer.weight, *optimizer.list_state_tensors()])


def test_a_divergence_is_reported_as_a_non_finite_step():
    optimizer = create_optimizer(torch.nn.Linear(8, 8))
    for _ in range(3):
        optimizer.update_preconditioner()
        optimizer.gradients.fill_(math.nan)
        assert not optimizer.step(LR)


def test_running_out_of_memory_in_an_update_cannot_be_retried():
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    optimizer = create_optimizer(torch.nn.Linear(2, 2))
    optimizer.inner_optimizer.register_step_pre_hook(raise_out_of_memory)
    with pytest.raises(StillhouseError, match="last checkpoint is kept"):
        optimizer.step(LR)


def test_a_transfer_set_selects_soap_unless_the_weights_are_sharded(project):
    def get_optimizers(**params):
        project.params |= params
        steps = project.create_plan().steps
        return [step.spec.round.optimizer for name, step in steps.items() if name.startswith("distill-")]

    assert get_optimizers() == [None, None]  # Their durations are set.
    del project.params["distill"]
    assert get_optimizers() == [None, "soap"]
    assert get_optimizers(launch={"fsdp": True}) == [None, None]
    assert get_optimizers(launch={}, distill=[{"method": "kd", "optimizer": "adamw"}]) == ["adamw"]
    with pytest.raises(StillhouseError, match="`optimizer: soap` needs unsharded weight matrices"):
        get_optimizers(launch={"fsdp": True}, distill=[{"method": "kd", "optimizer": "soap"}])


def train_and_get_losses(spec, directory):
    """Return the logit loss of each step, and one trained matrix."""
    losses = []

    class LossRecorder(Callback):
        def on_step_end(self, trainer, *_):
            losses.append(trainer.executor.optimizer.losses[0].item())

    trainer = distill.build_trainer(spec, directory)
    trainer.callbacks = [LossRecorder()]
    trainer.run()
    return losses, trainer.objective.student.layers[0].qkv.weight.detach().numpy()


def test_two_ranks_stay_identical_and_follow_one(project):
    settings = {"method": "kd", "student": "1x32", "steps": 12, "transfer_set": True, "precision": "fp32"}
    project.params["distill"] = [settings]
    expected_losses, _weight = train_and_get_losses(*prepare_step(project, "distill-1", "teacher"))
    outcomes = run_ranks(train_and_get_losses, *prepare_step(project, "distill-1", "teacher"))
    (losses, first_weight), (_losses, second_weight) = outcomes
    assert (first_weight == second_weight).all()
    assert losses[0] == pytest.approx(expected_losses[0], rel=1e-5)
    assert losses[:3] == pytest.approx(expected_losses[:3], rel=1e-3)
    # Each eigendecomposition amplifies rounding differences.
    assert losses == pytest.approx(expected_losses, rel=0.03)


@pytest.mark.parametrize(
    ("optimizer", "teacher_width", "expected_lr"),
    [("soap", 256, 0.055 / 192), ("soap", 768, 0.055 / 192 / 2), ("adamw", 768, 0.055 / 128)],
)
def test_the_default_lr_of_soap_uses_the_mean_width_and_is_lower_for_a_wide_teacher(
    optimizer, teacher_width, expected_lr
):
    teacher = ModelConfig("bert", 6, teacher_width, teacher_width // 64, 64, 1024, 100, 512, 0, 2, "gelu", 1e-12, None)
    requested = DistillationConfig(method="ofa", layers=[3, 2], hidden=[256, 192, 128], optimizer=optimizer)
    settings = apply_distillation_defaults(requested, 1000, kind=None, has_labels=False, teacher=teacher)
    assert settings.lr == pytest.approx(expected_lr)
