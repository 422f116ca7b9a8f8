"""Check and time the GPU code in under 8 minutes, with no downloads: `python -m benchmarks.gpu`.

It runs one `luigi ... Export` with CUDA graphs, a table of step times, and the tests marked `cuda`. Each part is a
subprocess with a timeout. The data is generated, and the teacher has all-MiniLM-L6-v2's sizes and random weights.
"""

import argparse
import csv
import gc
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.step import FLOP_PER_TOKEN, check_no_fallback, create_executor, measure_step
from pipeline.console.summary import format_table
from pipeline.planning.plan import Plan
from stages.core.specs import DistillSpec
from stages.objectives.distillation import DistillationObjective
from stages.steps.distill import build_trainer
from stages.training.prefetch import prefetch_batches
from stages.training.soap import EIGENBASIS_INTERVAL
from stages.training.state import StepContext
from stages.training.trainer import Trainer

REPOSITORY_ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = {"Export": 190, "step times": 125, "CUDA tests": 160}
TEACHER_SIZES: dict[str, Any] = {
    "num_hidden_layers": 6,
    "hidden_size": 384,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
}
ROW_COUNT = 8000
CLASS_COUNT = 20
WORD_COUNT = 4000
STEP_COUNT = EIGENBASIS_INTERVAL  # So that the timed steps include SOAP's eigendecompositions once.
# Each is a round's description, its step name and its batch size.
STEP_CASES = [("supernet", "distill-2", 32), ("supernet", "distill-2", 256), ("MiniLM", "distill-1", 32)]
STEP_VERSIONS = {"fast": "eager", "graphed": "CUDA graphs", "fused": "with fused kernels"}
LARGE_BATCH_SHAPE = (256, 128)


def write_project(directory: Path) -> Path:
    """Write a teacher, a classification task and a params file, whose path is returned."""
    import transformers

    words = [f"w{index}" for index in range(WORD_COUNT)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = transformers.BertTokenizer(vocab={token: token_id for token_id, token in enumerate(tokens)})
    tokenizer.save_pretrained(directory / "teacher")
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**TEACHER_SIZES)).save_pretrained(directory / "teacher")

    rng = random.Random(0)
    with (directory / "train.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for _ in range(ROW_COUNT):
            keyword = rng.choice(words[:CLASS_COUNT])
            filler_count = round(rng.triangular(3, 40, 8))
            row_words = [keyword, keyword, *rng.choices(words[CLASS_COUNT:], k=filler_count)]
            rng.shuffle(row_words)
            writer.writerow([" ".join(row_words), keyword])

    params = {
        "effort": "quick",
        "task": {"train": "train.csv"},
        "teacher": {"model": str(directory / "teacher")},
        "goal": {"max_drop": 20},
        "launch": {"processes": 1},
    }
    params_path = directory / "job.yaml"
    params_path.write_text(yaml.safe_dump(params))
    return params_path


def run_steps(trainer: Trainer, steps: range) -> float:
    """Run `steps` as the training loop does, and return the mean time of a step in seconds."""
    start_time = time.perf_counter()
    batches = prefetch_batches(trainer.prepare_step, steps, trainer.distributed.device)
    for step, batch in zip(steps, batches, strict=True):
        trainer.executor.optimizer.update_preconditioner()
        trainer.executor.run_step(batch, StepContext(step, steps.stop, lr=1e-5))
    trainer.distributed.wait_for_device()
    return (time.perf_counter() - start_time) / len(steps)


def measure_executor(trainer: Trainer, version: str) -> str:
    """Return the mean time of a step, including its batch and any teacher pass, as a table cell."""
    trainer.executor = create_executor(trainer, version)
    gc.collect()  # Destroying the earlier executor's graphs during a capture would invalidate that capture.
    for _ in range(trainer.executor.warmup_run_count):
        run_steps(trainer, range(STEP_COUNT))
    seconds = run_steps(trainer, range(STEP_COUNT))
    check_no_fallback(trainer)
    return f"{1000 * seconds:.1f} ms"


def measure_round_steps(spec: DistillSpec, directory: Path) -> list[str]:
    """Return a table cell for each of `STEP_VERSIONS`."""
    trainer = build_trainer(spec, directory)
    objective = trainer.objective
    objective.initialize_weights()
    objective.train()
    assert trainer.settings.steps
    objective.prepare_teacher_cache(trainer.settings.steps)
    assert isinstance(objective, DistillationObjective)
    objective.teacher.replay_capacity = 0  # The timed steps repeat the warm-up's, which must not save teacher passes.
    return [measure_executor(trainer, version) for version in STEP_VERSIONS]


def measure_large_step(version: str) -> str:
    """Return the rate of `benchmarks.step`'s large step as a share of `torch.mm`'s, as a table cell."""
    gc.collect()
    result = measure_step(version, *LARGE_BATCH_SHAPE, precision="bf16")
    torch_rate, _kernel_rate = result["matmul_rates"]
    return f"{result['tokens_per_second'] * FLOP_PER_TOKEN / torch_rate:.0%}"


def print_step_times(params_path: Path) -> None:
    """Print the step times of the project's rounds, and the large step's share of `torch.mm`'s rate."""
    plan = Plan(str(params_path), "", "2030-01-01")
    rows = [["step", "batch size", *STEP_VERSIONS.values()]]
    for description, step_name, batch_size in STEP_CASES:
        spec = plan.steps[step_name].spec
        assert isinstance(spec, DistillSpec)
        round_config = spec.round.model_copy(update={"batch_size": batch_size})
        spec = spec.model_copy(update={"round": round_config})
        cells = measure_round_steps(spec, params_path.parent / f"timing-{step_name}")
        rows.append([description, str(batch_size), *cells])
    shares = [measure_large_step(version) for version in STEP_VERSIONS]
    rows.append(["15 subnets, of torch.mm", str(LARGE_BATCH_SHAPE[0]), *shares])
    print(format_table(rows), flush=True)


def run_part(name: str, arguments: list[str]) -> tuple[str, float]:
    """Run `python -m` with `arguments`, and return its status and its duration in seconds."""
    start_time = time.perf_counter()
    try:
        result = subprocess.run([sys.executable, "-m", *arguments], cwd=REPOSITORY_ROOT, timeout=TIMEOUT_SECONDS[name])
    except subprocess.TimeoutExpired:
        return "timed out", time.perf_counter() - start_time
    status = "passed" if result.returncode == 0 else f"exit code {result.returncode}"
    return status, time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-times", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    if options.step_times:
        print_step_times(options.step_times)
        return

    with tempfile.TemporaryDirectory() as directory:
        params_path = str(write_project(Path(directory)))
        arguments_by_part = {
            "Export": ["luigi", "--module", "pipeline", "Export", "--params", params_path],
            "step times": ["benchmarks.gpu", "--step-times", params_path],
            "CUDA tests": ["pytest", "-q", "--tb=short", "--numprocesses", "7", "tests/gpu"],
        }
        results = {name: run_part(name, arguments) for name, arguments in arguments_by_part.items()}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    rows = [[name, status, f"{seconds:.0f} s"] for name, (status, seconds) in results.items()]
    print(format_table([["part", "status", "time"], *rows]))
    if any(status != "passed" for status, _seconds in results.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
