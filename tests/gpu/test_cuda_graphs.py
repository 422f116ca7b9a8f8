import gc

import pytest
import torch

from stages.models.layers.elastic import NORM_KERNELS, ElasticNorm
from stages.models.layers.kernels import enable_fusion
from stages.training.executors.graph_cache import CudaGraphRecorder
from stages.training.prefetch import prefetch_batches
from stages.training.state import StepContext
from tests.helpers import graphed_steps
from tests.helpers.graphed_steps import assert_same_training, build_trainer, create_executors

pytestmark = pytest.mark.cuda
# In bf16 the eager step packs its rows, and so runs other attention and relation kernels.
TOLERANCES = {"fp32": (0.01, 0.05), "bf16": (0.2, 0.4)}


@pytest.fixture(autouse=True)
def collect_earlier_graphs(device):
    """Destroying an earlier test's graph during a capture would invalidate the capture."""
    gc.collect()


@pytest.fixture(autouse=True)
def forbid_kernel_failure(monkeypatch):
    """The fallback gives the same results, so it would hide a broken Triton kernel."""
    monkeypatch.setattr(NORM_KERNELS, "failure_reason", None)
    yield
    assert NORM_KERNELS.failure_reason is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("row_count", "width"), [(1, 32), (77, 312), (5000, 768)])
@enable_fusion()
def test_the_fused_norm_equals_layer_norm(row_count, width, dtype):
    torch.manual_seed(0)
    width_key = str(width)
    norm = ElasticNorm([width], eps=1e-12).cuda()
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    residual = (3 + torch.randn(row_count, width, device="cuda")).requires_grad_()
    branch = torch.randn_like(residual, dtype=dtype, requires_grad=True)
    inputs = [residual, branch, *norm.parameters()]
    output_gradients = (torch.randn_like(residual), torch.randn_like(branch))

    expected_output = norm(residual + branch, width_key)
    expected_outputs = (expected_output, expected_output.to(dtype))
    actual_outputs = norm.normalize_sum(residual, branch, width_key)
    torch.testing.assert_close(actual_outputs, expected_outputs)
    with torch.no_grad():
        torch.testing.assert_close(norm.normalize_sum(residual, branch, width_key), expected_outputs)
    expected_gradients = torch.autograd.grad(expected_outputs, inputs, output_gradients)
    actual_gradients = torch.autograd.grad(actual_outputs, inputs, output_gradients)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).float().norm() < 0.005 * expected.float().norm()


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", graphed_steps.CASES)
def test_graphed_steps_equal_eager_steps(project, case, precision):
    trainer = build_trainer(project, case, precision)
    eager, graphed = create_executors(trainer, CudaGraphRecorder())
    graphs = graphed.graphs
    assert_same_training(trainer, eager, graphed, *TOLERANCES[precision])
    assert graphs.failure_reason is None


@pytest.mark.parametrize("case", ["supernet", "minilm", "tagging", "teacher"])
def test_fused_graphed_steps_equal_eager_steps(project, case):
    trainer = build_trainer(project, case, "bf16")
    eager, graphed = create_executors(trainer, CudaGraphRecorder())
    graphed.uses_fusion = True
    graphs = graphed.graphs
    assert_same_training(trainer, eager, graphed, *TOLERANCES["bf16"])
    assert graphs.failure_reason is None


def test_replays_draw_the_dropout_masks_of_eager_steps(project):
    trainer = build_trainer(project, "teacher")
    trainer.objective.model.dropout = 0.3
    eager, graphed = create_executors(trainer, CudaGraphRecorder())
    eager.prepare_batch = graphed.prepare_batch  # Dropout masks depend on the shape.
    graphs = graphed.graphs
    assert_same_training(trainer, eager, graphed, *TOLERANCES["fp32"])
    assert graphs.failure_reason is None


def test_a_replayed_step_never_synchronizes_the_device(project):
    trainer = build_trainer(project, "supernet", "bf16")
    _eager, trainer.executor = create_executors(trainer, CudaGraphRecorder())
    trainer.objective.teacher.replay_capacity = 0  # The teacher's graph then runs in every pass.
    graphs = trainer.executor.graphs
    try:
        for debug_mode in ("default", "default", "error"):
            torch.cuda.set_sync_debug_mode(debug_mode)
            batches = prefetch_batches(trainer.prepare_step, range(8), trainer.distributed.device)
            for step, batch in enumerate(batches):
                trainer.executor.run_step(batch, StepContext(step, total_steps=8, lr=1e-4))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert graphs.failure_reason is None
    assert trainer.executor.is_loss_finite


def test_the_luigi_command_learns_with_cuda_graphs(project):
    project.params["launch"] = {"processes": 1}
    project.params["teacher"]["steps"] = 150
    for settings in [project.params["teacher"], *project.params["distill"]]:
        settings["precision"] = "bf16"
    result = project.run_luigi("Distill")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("Training with CUDA graphs") == 3, result.stdout
    assert "without CUDA graphs" not in result.stdout
    assert project.read_json("distill-2/result.json")["dev"]["2x32"] > 0.9


def test_training_continues_eagerly_after_a_failed_capture(project):
    trainer = build_trainer(project, "teacher")
    trainer.objective.model.dropout = 0.3
    eager, graphed = create_executors(trainer, CudaGraphRecorder())
    graphs = graphed.graphs

    def synchronize(objective, arguments, loss_sums):
        loss_sums["labels"].item()

    graphed.objective.register_forward_hook(synchronize)
    eager.prepare_batch = graphed.prepare_batch  # Dropout masks depend on the shape.
    assert_same_training(trainer, eager, graphed, *TOLERANCES["fp32"])
    assert graphs.failure_reason.startswith("a capture failed")
    assert graphed.graphs is None
