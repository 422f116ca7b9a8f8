import errno
import math
import threading

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from stages.config import TrainingConfig
from stages.core.errors import StillhouseError
from stages.data.shards import ShardSet
from stages.distributed.context import init_distributed
from stages.objectives.teacher import FrozenTeacher
from stages.steps import distill
from stages.training.callbacks.base import Callback
from stages.training.optimizer import FlatGradientOptimizer, compute_lr_factor
from tests.helpers import tiny
from tests.helpers.resume import assert_same_weights


def read_tensorboard_events(project, step_name):
    return EventAccumulator(str(project.output_directory / step_name / "tensorboard")).Reload()


class StopAfterTwoSteps(Callback):
    def __init__(self):
        self.events = []

    def on_step_end(self, trainer, context, rows):
        self.events.append(("step", context.step, context.total_steps))

    def on_evaluation(self, trainer, dev_scores):
        self.events.append(("evaluation", trainer.state.step))

    def should_stop(self, trainer):
        return trainer.state.step == 2

    def on_checkpoint(self, trainer):
        self.events.append(("checkpoint", trainer.state.step))


def test_a_callback_observes_the_loop_and_can_stop_it(project, tmp_path):
    project.params["teacher"]["steps"] = 1
    project.run("teacher")
    trainer = distill.build_trainer(project.create_plan().steps["distill-1"].spec, tmp_path)
    callback = StopAfterTwoSteps()
    trainer.callbacks.append(callback)
    with pytest.raises(StillhouseError, match="Stopped at step 2 of 8"):
        trainer.run()
    assert callback.events == [("evaluation", 0), ("step", 0, 8), ("evaluation", 2), ("step", 1, 8), ("checkpoint", 2)]
    assert (tmp_path / "checkpoints" / "step-000000002").is_dir()


def test_gradient_accumulation_equals_one_large_batch(projects):
    single_batch = projects("single_batch")
    accumulated = projects("accumulated")
    for project, micro_batch_size in ((single_batch, None), (accumulated, 5)):
        shared_settings = {"steps": 6, "dropout": 0, "micro_batch_size": micro_batch_size}
        round_settings = {
            "init": "sliced",
            "losses": {"relation": 1},
            "temperature_schedule": {"kind": "flsw", "beta": 4, "gamma": 1},
        }
        project.params["corpus"] = "corpus.txt"
        project.params["teacher"] |= shared_settings
        project.params["distill"] = [project.params["distill"][1] | round_settings | shared_settings]
        project.run("distill-1")
    for step_name in ("teacher", "distill-1"):
        assert_same_weights(single_batch.load_weights(step_name), accumulated.load_weights(step_name), 3e-4)


def test_cached_teacher_outputs_equal_computed_ones_and_save_forward_passes(projects, monkeypatch):
    cache_misses = []
    get_outputs = FrozenTeacher.get_outputs

    def record_cache_miss(teacher, batch):
        cache_misses.append(not batch.teacher_outputs)
        return get_outputs(teacher, batch)

    def run_distillation(cache_gb):
        cache_misses.clear()
        project = projects(str(cache_gb))
        settings = {"steps": 30, "batch_size": 64, "lr": 1e-4, "augment": 0, "losses": {"relation": 1}}
        project.params["distill"] = [project.params["distill"][1] | settings | {"cache_gb": cache_gb}]
        project.run("distill-1")
        assert not (project.output_directory / "distill-1" / "cache").exists()
        return project.load_weights("distill-1"), sum(cache_misses)

    monkeypatch.setattr(FrozenTeacher, "get_outputs", record_cache_miss)
    uncached_weights, uncached_pass_count = run_distillation(cache_gb=0)
    cached_weights, cached_pass_count = run_distillation(cache_gb=1)
    assert_same_weights(uncached_weights, cached_weights, 2e-4)
    assert uncached_pass_count == 30
    assert cached_pass_count <= 6


@pytest.mark.parametrize(("has_task", "min_margin"), [(True, 0.2), (False, 0)])
def test_least_squares_initialization_scores_best_before_training(project, has_task, min_margin):
    if not has_task:
        project.params |= {"task": None, "corpus": "corpus.txt"}
    supernet_settings = project.params["distill"][1]
    scores = {}
    for init in ("fitted", "sliced", "random"):
        project.params["distill"] = [supernet_settings | {"steps": 0, "init": init}]
        project.run("distill-1")
        scores[init] = project.read_json("distill-1/result.json")["dev"]["2x32"]
        if not has_task:  # The dev score is a loss.
            scores[init] *= -1
    assert scores["fitted"] > max(scores["sliced"], scores["random"]) + min_margin


def test_dev_and_test_rows_in_the_corpus_are_not_trained_on(project):
    held_out_text = "".join(f"{text.upper()}\n" for text, _ in tiny.generate_examples(60, seed=1))
    (project.directory / "more.txt").write_text(held_out_text)
    project.params["corpus"] = ["corpus.txt", "more.txt"]
    project.params["distill"][0]["augment"] = 0
    project.run("teacher")
    spec = project.create_plan().steps["distill-1"].spec
    loader = distill.build_trainer(spec, project.directory).loader
    test_fingerprints = ShardSet(spec.task.path).get_split("test").rows.compute_fingerprints()

    batches = [loader.get_batch(step) for step in range(loader.batches_per_epoch)]
    unlabelled_fingerprints = np.concatenate(
        [rows.compute_fingerprints()[rows.labels < 0] for rows in batches if len(rows)]
    )
    assert np.isin(test_fingerprints, loader.dataset.rows.compute_fingerprints()).sum() > 50
    assert len(unlabelled_fingerprints) > 250
    assert not np.isin(test_fingerprints, unlabelled_fingerprints).any()


def test_the_best_weights_on_dev_are_saved_and_the_curves_are_written(project):
    project.run()
    student_tags = read_tensorboard_events(project, "distill-2").Tags()["scalars"]
    assert {"loss/logits", "loss/labels", "dev/1x16", "lr", "tokens_per_second"} <= set(student_tags)
    teacher_dev_points = read_tensorboard_events(project, "teacher").Scalars("dev/3x48")
    saved_model_score = project.read_json("evaluate/report.json")["teacher"]["dev"]["accuracy"]
    assert saved_model_score == pytest.approx(max(point.value for point in teacher_dev_points))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_in_the_tensorboard_thread_fails_the_step(project, monkeypatch):
    write_record = RecordWriter.write
    failed_threads = []

    def fail_on_losses(writer, data):
        if b"loss/total" in data:
            failed_threads.append(threading.current_thread())
            raise OSError(errno.ENOSPC, "No space left on device")
        write_record(writer, data)

    monkeypatch.setattr(RecordWriter, "write", fail_on_losses)
    with pytest.raises(StillhouseError, match="is full"):
        project.run("teacher")
    failed_threads[0].join()  # Otherwise pytest reports the thread's exception in a later test.


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns(project, precision):
    project.params["teacher"] |= {"precision": precision, "steps": 150}
    project.run("teacher")
    assert project.read_json("teacher/result.json")["best_score"] > 0.9


@pytest.mark.parametrize(
    ("schedule", "middle_factor", "last_factor"),
    [
        ("constant", 1, 1),
        ("linear", 0.5, 0),
        ("cosine", 0.5, 0),
        ("cosine_with_restarts", 0.5, 0),
        ("polynomial", 0.25, 0),
        ("one_cycle", 0.5, 0),
    ],
)
def test_schedules_warm_up_and_decay(schedule, middle_factor, last_factor):
    settings = TrainingConfig(schedule=schedule, warmup=0.1)
    factors = [compute_lr_factor(settings, update_index, 1000) for update_index in range(1000)]
    assert 0 < factors[0] < 0.05
    assert factors[:100] == sorted(factors[:100])
    assert (factors[100], factors[550], factors[-1]) == pytest.approx((1, middle_factor, last_factor), abs=0.01)
    assert (factors[401] > 0.99) == (schedule in ("constant", "cosine_with_restarts"))


def test_an_fp16_overflow_skips_the_update_and_does_not_advance_the_schedule():
    layer = torch.nn.Linear(2, 2)
    optimizer = FlatGradientOptimizer(layer, TrainingConfig(), torch.float16, init_distributed(), 1)
    initial_weight = layer.weight.clone()

    optimizer.gradients.fill_(math.inf)
    assert optimizer.step(0.1)
    assert optimizer.update_count == 0
    assert torch.equal(layer.weight, initial_weight)

    optimizer.gradients.fill_(1e4)
    assert optimizer.step(0.1)
    assert optimizer.update_count == 1
    assert not torch.equal(layer.weight, initial_weight)
    state_tensors, _metadata = optimizer.get_state()
    assert state_tensors["0.step"] == 1  # Adam's bias correction does not count the skipped update.
