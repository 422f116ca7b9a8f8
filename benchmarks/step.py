"""Compare the supernet step with its reference version and with matmul FLOP/s: `python -m benchmarks.step`.

It uses BERT-base with random weights, the published grid of 15 subnets and 32 relation heads. Nothing is downloaded.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

from pipeline.console.summary import format_table
from pipeline.launchers.local import build_worker_environment
from stages.config import DistillationConfig
from stages.data.sequences import PackedSequences
from stages.distributed.context import init_distributed
from stages.distributed.parallelize import FsdpRoot
from stages.model_config import ModelConfig
from stages.models.architectures.bert import ElasticEncoder, initialize_random_weights
from stages.models.layers.elastic import NORM_KERNELS
from stages.models.layers.kernels import compute_linear
from stages.objectives.distillation import DistillationObjective
from stages.training.executors.eager import EagerStepExecutor
from stages.training.executors.graph_cache import CudaGraphRecorder
from stages.training.executors.graphed import GraphedStepExecutor
from stages.training.state import StepContext
from stages.training.trainer import Trainer

BERT_BASE = ModelConfig("bert", 12, 768, 12, 64, 3072, 30522, 512, 0, 2, "gelu", 1e-12, None)
FLOP_PER_TOKEN = 774e6  # At 128 tokens a sequence.
CHECKED_WEIGHT = "encoder.layer.0.intermediate.dense.weight"
GRAPHED_VERSIONS = ("graphed", "fused")


def create_executor(trainer: Trainer, version: str) -> EagerStepExecutor:
    arguments = (trainer.objective, trainer.settings, 0, FsdpRoot())
    if version not in GRAPHED_VERSIONS:
        return EagerStepExecutor(*arguments)
    executor = GraphedStepExecutor(*arguments, CudaGraphRecorder())
    executor.uses_fusion = version == "fused"
    return executor


def check_no_fallback(trainer: Trainer) -> None:
    """Exit with an error if the trainer's graphs or the fused LayerNorm have failed."""
    if isinstance(trainer.executor, GraphedStepExecutor) and trainer.executor.graphs is None:
        sys.exit("The graphed executor fell back to eager steps.")
    if NORM_KERNELS.failure_reason:
        sys.exit("The fused LayerNorm fell back to PyTorch operations.")


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        init_distributed().wait_for_device()
        start_time = time.perf_counter()
        function()
        init_distributed().wait_for_device()
        times.append(time.perf_counter() - start_time)
    return median(times)


def measure_matmul_rates(token_count: int, dtype: torch.dtype) -> list[float]:
    """Return the FLOP/s of a [token_count, 768] by [768, 3072] product: torch's, and that of `compute_linear`."""
    device = init_distributed().device
    inputs = torch.randn(token_count, 768, dtype=dtype, device=device)
    weight = torch.randn(3072, 768, dtype=dtype, device=device)
    product_count = 10
    flop = product_count * 2 * inputs.numel() * len(weight)

    def run_products(linear_function: Callable) -> None:
        for _ in range(product_count):
            linear_function(inputs, weight)

    rates = []
    for linear_function in (F.linear, compute_linear):
        seconds = measure_median_seconds(partial(run_products, linear_function), repeats=3)
        rates.append(flop / seconds)
    return rates


def measure_step(version: str, batch_size: int, length: int, precision: str) -> dict:
    distributed = init_distributed()
    torch.manual_seed(0)
    grid = {"layers": (6, 4, 3), "hidden": (768, 512, 384, 256, 192)}
    settings = DistillationConfig(method="ofa", **grid, relation_heads=32, precision=precision, batch_size=batch_size)
    teacher = ElasticEncoder(BERT_BASE)
    student = ElasticEncoder.create_student(BERT_BASE, settings.shapes, None)
    initialize_random_weights(teacher)
    student.words.set_trainable_tokens(np.arange(BERT_BASE.vocab_size))
    token_ids = np.random.default_rng(0).integers(BERT_BASE.vocab_size, size=batch_size * length)
    rows = PackedSequences.from_arrays(token_ids, np.full(batch_size, length))
    loader = SimpleNamespace(seed=0, get_batch=lambda _: rows)
    objective = DistillationObjective(
        student, teacher, settings, loader, rows, distributed, Path(), initialize_random_weights
    )
    objective.initialize_weights()
    if version == "plain":
        from benchmarks.plain import ReferenceSupernet

        reference_supernet = ReferenceSupernet(teacher, student, objective.projections, 32).to(distributed.device)
        dtype = objective.dtype
        tokens = torch.from_numpy(rows.pad_values(rows.tokens)).to(distributed.device)
        del objective, teacher, student
        trainable_parameters = [parameter for parameter in reference_supernet.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trainable_parameters, lr=0.0)

        def run_step() -> tuple[torch.Tensor, torch.Tensor]:
            optimizer.zero_grad()
            loss = reference_supernet.accumulate_gradients(tokens, torch.ones_like(tokens, dtype=torch.bool), dtype)
            torch.nn.utils.clip_grad_norm_(reference_supernet.parameters(), 1.0)
            optimizer.step()
            return loss, reference_supernet.student.get_parameter(CHECKED_WEIGHT).grad
    else:
        dtype = objective.dtype
        trainer = Trainer(objective.to(distributed.device), loader, settings, Path())
        trainer.executor = create_executor(trainer, version)
        if version == "compiled":
            for model in objective.models:
                model.compile_layers()

        def run_step() -> tuple[torch.Tensor, torch.Tensor]:
            trainer.executor.run_step(trainer.prepare_step(0), StepContext(step=0, total_steps=1, lr=0.0))
            return trainer.executor.optimizer.losses[0], student.layers[0].expand.weight.grad[0]

    loss, gradient = run_step()
    result = {"loss": loss.item(), "gradient": gradient[::64, ::16].flatten().tolist()}
    uses_cuda = distributed.device.type == "cuda"
    if uses_cuda:
        round_count = 5
    elif version == "plain":
        round_count = 1
    else:
        round_count = 3
    step_seconds = []
    matmul_rates = []
    for _ in range(round_count):  # The two measurements alternate, because a shared machine's speed drifts.
        step_seconds.append(measure_median_seconds(run_step, repeats=3 if uses_cuda else 1))
        matmul_rates.append(measure_matmul_rates(len(rows.tokens), dtype))
    if version in GRAPHED_VERSIONS:
        check_no_fallback(trainer)
    if uses_cuda:
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result | {
        "tokens_per_second": len(rows.tokens) / median(step_seconds),
        "matmul_rates": np.median(matmul_rates, 0).tolist(),
        "peak_bytes": peak_bytes,
    }


def check_matches_reference(version: str, result: dict, reference: dict) -> None:
    """Exit with an error unless the loss and the gradient of `result` are close to those of `reference`."""
    cosine = F.cosine_similarity(torch.tensor(result["gradient"]), torch.tensor(reference["gradient"]), 0).item()
    print(f"{version}: loss {result['loss']:.6f}, plain {reference['loss']:.6f}; gradients' cosine {cosine:.6f}")
    if abs(result["loss"] / reference["loss"] - 1) > 0.02 or cosine < 0.99:
        sys.exit(f"The {version} step does not match the plain one.")


def main() -> None:
    has_cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="bf16" if has_cuda else "fp32")
    parser.add_argument("--batch-size", type=int, default=256 if has_cuda else 16)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    tokens_per_batch = options.batch_size * 128
    if options.one:
        version = options.one[0]
        length = int(options.one[1])
        print(json.dumps(measure_step(version, tokens_per_batch // length, length, options.precision)))
        return
    device_name = torch.cuda.get_device_name() if has_cuda else f"{torch.get_num_threads()} CPU threads"
    print(f"{device_name}, {options.precision}")
    rows = [["version", "batch", "tokens/s", "speed-up", "of torch.mm", "of best kernel", "GFLOP/s", "peak memory"]]
    cases = [("plain", 128), ("fast", 128), ("fast", 512)]
    if has_cuda:
        cases += [("compiled", 128), ("graphed", 128), ("fused", 128)]
    results = {}
    for version, length in cases:
        command = [sys.executable, "-m", "benchmarks.step", *sys.argv[1:], "--one", version, str(length)]
        output = subprocess.run(command, env=build_worker_environment(1), stdout=subprocess.PIPE, check=True).stdout
        result = json.loads(output.splitlines()[-1])
        results[version, length] = result
        reference = results["plain", 128]
        tokens_per_second = result["tokens_per_second"]
        torch_and_best_rates = (result["matmul_rates"][0], max(result["matmul_rates"]))
        utilizations = ["", ""]
        if length == 128:
            utilizations = [f"{tokens_per_second * FLOP_PER_TOKEN / rate:.0%}" for rate in torch_and_best_rates]
        rows.append(
            [
                version,
                f"{tokens_per_batch // length} x {length}",
                f"{tokens_per_second:,.0f}",
                f"{tokens_per_second / reference['tokens_per_second']:.1f}x",
                *utilizations,
                " / ".join(f"{rate / 1e9:,.0f}" for rate in torch_and_best_rates),
                f"{result['peak_bytes'] / 1e9:.2f} GB",
            ]
        )
        if length == 128 and result is not reference:
            check_matches_reference(version, result, reference)
    print(format_table(rows))


if __name__ == "__main__":
    main()
