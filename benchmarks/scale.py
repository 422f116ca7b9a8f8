"""Measure how data loading scales with the shard count, and extrapolate to 100 million sequences on 64 GPUs.

One full shard is made from text, and the larger corpora are hard links to it. So every read comes from the page cache.
"""

import argparse
import contextlib
import json
import re
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stages.core.io import read_record, write_record
from stages.core.specs import ArtifactRef

SCALES = (1, 10, 100)
TEXT_MEGABYTES = 36  # A full shard, and the start of a second.
BATCH_ROWS = 4096
READING_SECONDS = 4
SEQUENCE_COUNT = 100_000_000
GPU_COUNT = 64


def write_synthetic_project(directory: Path) -> None:
    """Write a BERT-sized vocabulary, a corpus with Zipf-distributed words, and a params file."""
    import numpy as np
    from transformers import BertConfig, BertTokenizer

    rng = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    words = list(dict.fromkeys("".join(rng.choice(letters, size)) for size in rng.integers(2, 7, 39_000)))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)}).save_pretrained(directory / "model")
    BertConfig(vocab_size=len(vocabulary)).save_pretrained(directory / "model")
    (directory / "model" / "model.safetensors").touch()  # Shard never opens it.
    frequencies = 1 / np.arange(1, len(words) + 1)
    with (directory / "corpus.txt").open("w") as file:
        while file.tell() < TEXT_MEGABYTES * 1e6:
            lines = rng.choice(len(words), (1000, 80), p=frequencies / frequencies.sum()).tolist()
            file.writelines(" ".join(words[index] for index in line) + "\n" for line in lines)
    (directory / "job.yaml").write_text("{corpus: corpus.txt, teacher: {model: model}}")


def plan_corpus_step(directory: Path, workdir: str):
    from pipeline.planning.plan import Plan

    plan = Plan(str(directory / "job.yaml"), str(directory / workdir), "")
    return plan, plan.steps["shard-corpus"]


def measure_sharding(directory: Path) -> dict:
    """Time Shard's pass over the text, and then that of a rank that is assigned no shard and so only reads."""
    from stages.data.tokenizer import TextTokenizer, save_tokenizer
    from stages.steps import shard
    from stages.steps.shard_corpus import shard_corpus

    class IdleRank:
        rank = -1
        world_size = 2

        def suspend_collective_timeout(self, purpose):
            return contextlib.nullcontext()

        def all_gather_object(self, value, purpose=""):
            other_rank_value = ({0: {"blocks": []}}, value[1])
            return [value, other_rank_value]

    write_synthetic_project(directory)
    _, step = plan_corpus_step(directory, "real")
    seconds = {}
    save_tokenizer(step.spec.tokenizer.path, step.spec.max_length, step.directory / "tokenizer")
    tokenizer = TextTokenizer(step.directory / "tokenizer")
    for name, distributed in {"tokenizing": None, "reading": IdleRank()}.items():
        start_time = time.perf_counter()
        shard_corpus(step.spec, tokenizer, step.directory, distributed)
        seconds[name] = time.perf_counter() - start_time
    shard.run(step.spec, step.directory)  # Keeps the shards, and adds the manifest.
    return seconds | {"sequences": read_record(step.directory / "manifest.json")["splits"]["corpus"]["sequences"]}


def replicate_shard(root: Path, scale: int) -> int:
    """Create a completed step with `scale` hard links to the first shard, and return its sequence count."""
    source_directory = plan_corpus_step(root, "real")[1].directory
    directory = plan_corpus_step(root, str(scale))[1].directory
    manifest = read_record(source_directory / "manifest.json")
    full_shard = manifest["splits"]["corpus"]["shards"][0]
    shards = [full_shard | {"file": f"corpus-{index:05d}.tar"} for index in range(scale)]
    directory.mkdir(parents=True)
    for shard in shards:
        (directory / shard["file"]).hardlink_to(source_directory / full_shard["file"])
    write_record(directory / "manifest.json", manifest | {"splits": {"corpus": {"shards": shards}}})
    checksums = {shard["file"]: {"size": full_shard["bytes"], "sha256": full_shard["sha256"]} for shard in shards}
    write_record(directory / "result.json", {"seconds": 0, "files": list(checksums), "checksums": checksums})
    return scale * sum(block["sequences"] for block in full_shard["blocks"])


def measure_reading(directory: Path) -> dict:
    """Measure the loader's start-up time, memory and throughput. Imports do not depend on the data and are excluded."""
    from stages.training.training_data import TrainingData

    start_time = time.perf_counter()
    loader = TrainingData(None, ArtifactRef(path=directory, digest="")).create_loader(BATCH_ROWS, 0)
    opened_time = time.perf_counter()
    loader.get_batch(0)
    first_batch_time = time.perf_counter()
    row_count = 0
    step = 1
    while time.perf_counter() < first_batch_time + READING_SECONDS:
        row_count += len(loader.get_batch(step))
        step += 1
    rate = row_count / (time.perf_counter() - first_batch_time)
    # VmHWM is this process's own peak, whereas ru_maxrss starts at the parent's.
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return {
        "opening": opened_time - start_time,
        "start": first_batch_time - start_time,
        "memory": peak_kb / 1e3,
        "rate": rate,
    }


def measure_index_memory(directory: Path) -> dict:
    """Measure the manifest's memory, which is the only part of the loader's memory that grows with the corpus."""
    import tracemalloc

    from stages.training.training_data import TrainingData

    tracemalloc.start()
    TrainingData(None, ArtifactRef(path=directory, digest=""))
    return {"index": tracemalloc.get_traced_memory()[1] / 1e6}


def measure_integrity_check(workdir: Path) -> dict:
    _, step = plan_corpus_step(workdir.parent, workdir.name)
    start_time = time.perf_counter()
    assert step.is_complete_with_dependencies
    return {"seconds": time.perf_counter() - start_time}


MEASUREMENTS = {
    measurement.__name__: measurement
    for measurement in (measure_sharding, measure_reading, measure_index_memory, measure_integrity_check)
}


def run_in_subprocess(measurement, path: Path) -> dict:
    command = [sys.executable, "-m", "benchmarks.scale", "--part", measurement.__name__, str(path)]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def measure_scale(root: Path, scale: int) -> dict:
    result = {"shards": scale, "sequences": replicate_shard(root, scale)}
    step_directory = plan_corpus_step(root, str(scale))[1].directory
    result |= run_in_subprocess(measure_reading, step_directory)
    result |= run_in_subprocess(measure_index_memory, step_directory)
    for name in ("first_check", "later_check"):
        result[name] = run_in_subprocess(measure_integrity_check, root / str(scale))["seconds"]
    return result


def extrapolate(smaller: dict, larger: dict) -> dict:
    """Extrapolate to SEQUENCE_COUNT: linearly for the manifest and checksum costs, with a constant shuffle window."""
    extrapolation_factor = (SEQUENCE_COUNT - larger["sequences"]) / (larger["sequences"] - smaller["sequences"])
    growth = {name: extrapolation_factor * max(0, larger[name] - smaller[name]) for name in larger}
    growth |= {"start": growth["opening"], "memory": growth["index"], "rate": 0}
    return {name: larger[name] + growth[name] for name in larger}


def print_report(measured: list[dict], sharding_result: dict) -> None:
    estimate = extrapolate(*measured[-2:])
    row_format = (
        "| {} | {shards:,.0f} | {sequences:,.0f} | {start:.2f} s | {memory:,.0f} MB | {rate:,.0f} | "
        "{first_check:.2f} s | {later_check:.3f} s |"
    )
    print("| | Shards | Sequences | To first batch | Peak memory | Sequences/s | First check | Later check |")
    print("|---" * 8 + "|")
    for result in measured:
        print(row_format.format(f"{result['shards']}x", **result))
    print(row_format.format("Estimate", **estimate))

    tokenizing_rate = TEXT_MEGABYTES / sharding_result["tokenizing"]
    reading_rate = TEXT_MEGABYTES / sharding_result["reading"]
    max_speedup = sharding_result["tokenizing"] / sharding_result["reading"]
    corpus_ratio = SEQUENCE_COUNT / sharding_result["sequences"]
    reading_minutes = corpus_ratio * sharding_result["reading"] / 60
    tokenizing_minutes = corpus_ratio * max(0, sharding_result["tokenizing"] - sharding_result["reading"]) / 60
    serial_minutes = reading_minutes + tokenizing_minutes
    parallel_minutes = reading_minutes + tokenizing_minutes / GPU_COUNT
    print(
        f"\nMeasured on synthetic text: Shard takes {tokenizing_rate:.1f} MB/s in one process, and "
        f"reading alone {reading_rate:.0f} MB/s. Every process reads all the text, so more of them "
        f"gain at most {max_speedup:.0f}x.\n\n"
        f"Estimate, not measured, for {SEQUENCE_COUNT:,} sequences of 128 tokens on {GPU_COUNT} GPUs. Every rank "
        f"reads the same windows and takes its part of each batch of {BATCH_ROWS:,}, so the last row holds for each "
        f"rank, and the rate is the whole job's: {estimate['rate'] / GPU_COUNT:,.0f} sequences/s for each GPU, or "
        f"{SEQUENCE_COUNT / estimate['rate'] / 60:.0f} min of reading in an epoch. Each node reads "
        f"{estimate['rate'] * 128 * 2 / 1e6:.0f} MB/s at that rate, and its storage must keep up. Sharding takes "
        f"{serial_minutes:,.0f} min in one process, and {parallel_minutes:,.0f} min in {GPU_COUNT} that "
        "each have as many cores as this one."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        measurement_name, path = options.part
        print(json.dumps(MEASUREMENTS[measurement_name](Path(path))))
        return
    with tempfile.TemporaryDirectory() as name:
        sharding_result = run_in_subprocess(measure_sharding, Path(name))
        print_report([measure_scale(Path(name), scale) for scale in SCALES], sharding_result)


if __name__ == "__main__":
    main()
