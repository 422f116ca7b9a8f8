"""Measure `stillhouse predict` and the exported graphs: `python -m benchmarks.serving DATA EXPORT`.

EXPORT is a text classifier's export. The first table gives the whole `predict` command's rate as a share of bare ONNX
Runtime's, which gets tokenized batches that are sorted by length. `serving_peers.py` prints the second.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np

from benchmarks import environments, jobs
from pipeline.console.summary import format_table
from stages.core.cpu_quota import count_available_cores
from stages.data.sequences import PackedSequences
from stages.data.tokenizer import TextTokenizer
from stages.export.onnx.session import OnnxSession

CASES = ("predict", "peers")
BATCH_SIZES = (1, 4, 8, 16, 32, 64)
SWEEP_BATCH_STRIDE = 100
BARE_BATCH_STRIDE = 10  # For the best configuration, which is timed before `predict` and again after it.
PEER_ROW_COUNT = 192
# Their telemetry package is optional, and is not installed.
PEER_PACKAGES = (*environments.OPTIMUM_PACKAGES, "openvino==2026.5.1", "nncf==3.5.0", "pydot==3.0.4")


def read_texts(data_directory: Path, row_count: int) -> list[str]:
    """Return Banking77's training texts in a random order, repeated up to `row_count`."""
    with (data_directory / "banking77" / "train.csv").open(newline="", encoding="utf-8") as file:
        texts = [row["text"].strip() for row in csv.DictReader(file)]
    np.random.default_rng(0).shuffle(texts)
    return list(islice(cycle(texts), row_count))


def time_bare_runtime(
    graph_path: Path, rows: PackedSequences, batch_size: int, thread_count: int, stride: int
) -> float:
    """Return the seconds per row on every `stride`-th batch of the sorted `rows`, with calls on all cores."""
    session = OnnxSession(graph_path, thread_count)
    order = np.argsort(rows.lengths)
    batch_starts = range(0, len(rows), batch_size)[stride // 2 :: stride]
    batches = [rows.take(order[start : start + batch_size]) for start in batch_starts]
    feeds = list(map(session.build_input_feed, batches))
    session.run(feeds[-1])
    worker_count = count_available_cores() // thread_count

    def run_partition(worker_index: int) -> None:
        for feed in feeds[worker_index::worker_count]:
            session.run(feed)

    with ThreadPoolExecutor(worker_count) as executor:
        start_time = time.perf_counter()
        list(executor.map(run_partition, range(worker_count)))
        return (time.perf_counter() - start_time) / sum(map(len, batches))


def time_predict_command(export_directory: Path, texts: list[str], directory: Path) -> float:
    """Return the seconds per row of the whole command, from a CSV file to JSON Lines."""
    input_path = directory / "rows.csv"
    with input_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *zip(texts)])
    command = [sys.executable, "-c", "from pipeline.cli import main; main()"]
    command += ["predict", str(export_directory), str(input_path), "--text", "text"]
    with (directory / "predictions.jsonl").open("w+b") as output_file:
        start_time = time.perf_counter()
        subprocess.run(command, stdout=output_file, check=True)
        seconds = time.perf_counter() - start_time
        output_file.seek(0)
        assert sum(1 for _ in output_file) == len(texts)
    return seconds / len(texts)


def compare_predict(export_directory: Path, texts: list[str], directory: Path) -> None:
    graph_path = export_directory / "model.onnx"
    tokenizer = TextTokenizer(export_directory / "model")
    rows = tokenizer.encode_truncated([[text] for text in texts]).rows
    time_configuration = partial(time_bare_runtime, graph_path, rows)
    configurations = product(BATCH_SIZES, {1, count_available_cores()})
    batch_size, thread_count = min(configurations, key=lambda pair: time_configuration(*pair, SWEEP_BATCH_STRIDE))

    seconds_before = time_configuration(batch_size, thread_count, BARE_BATCH_STRIDE)
    predict_seconds = time_predict_command(export_directory, texts, directory)
    seconds_after = time_configuration(batch_size, thread_count, BARE_BATCH_STRIDE)
    bare_seconds = (seconds_before + seconds_after) / 2
    table = [[f"on {count_available_cores()} core(s)", "rows/s", "share"]]
    for name, seconds in {
        f"ONNX Runtime, batches of {batch_size}, {thread_count} thread(s) per call": bare_seconds,
        f"stillhouse predict, {len(texts):,} rows": predict_seconds,
    }.items():
        table.append([name, f"{1 / seconds:,.0f}", f"{bare_seconds / seconds:.0%}"])
    print(format_table(table), end="\n\n", flush=True)


def compare_peers(export_directory: Path, texts: list[str], directory: Path, interpreter: Path) -> None:
    texts_path = directory / "texts.json"
    texts_path.write_text(json.dumps(texts[:PEER_ROW_COUNT]))
    script_path = Path(__file__).with_name("serving_peers.py")
    subprocess.run([interpreter, "-P", script_path, export_directory / "model", texts_path, directory], check=True)
    print(format_table(json.loads((directory / "peers.json").read_bytes())))


def main() -> None:
    parser = jobs.create_benchmark_parser(__doc__)
    parser.add_argument("export", type=lambda name: Path(name).resolve(), help="a text classifier's export")
    parser.add_argument("--rows", type=int, default=100_000, help="at least 10,000")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    if not (options.export / "model" / "onnx" / "model.onnx").exists():
        parser.error(f"{options.export} has no model/onnx/model.onnx. Run Export again, and pass its directory.")
    texts = read_texts(options.data, options.rows)
    with tempfile.TemporaryDirectory() as directory_name:
        if "predict" in options.only:
            compare_predict(options.export, texts, Path(directory_name))
        if "peers" in options.only:
            interpreter = environments.create_python_environment(options.workdir / "serving-peers", PEER_PACKAGES)
            compare_peers(options.export, texts, Path(directory_name), interpreter)


if __name__ == "__main__":
    main()
