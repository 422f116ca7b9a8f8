"""Trains one data set's student with stillhouse, TextBrewer or silverspoon-kd."""

import argparse
import math
import random
from pathlib import Path
from typing import Any

import numpy as np
import silverspoon_kd
import textbrewer
import torch
import transformers

from benchmarks import jobs
from benchmarks.peers.cases import CASES
from benchmarks.peers.timer import RunTimer
from benchmarks.suite.rows import MINILM_L6, ROWS_BY_NAME
from benchmarks.suite.runs import SEEDS, RowProjects
from pipeline.planning.plan import Plan
from stages.data.sequences import IGNORE_INDEX, PackedSequences
from stages.data.shards import ShardSet
from stages.distributed.context import init_distributed
from stages.evaluation.inference import compute_task_scores
from stages.models import serialization
from stages.models.architectures.bert import ElasticEncoder, initialize_random_weights
from stages.models.base import Model
from stages.models.huggingface_loader import build_transformers_inputs, load_transformers_model
from stages.models.initialization.slicing import initialize_by_slicing
from stages.steps import distill
from stages.tasks.evaluation_set import EvaluationSet
from stages.training.callbacks.base import Callback
from stages.training.callbacks.evaluation import EvaluationCallback
from stages.training.trainer import Trainer

BATCH_SIZE = 32
LENGTH_GROUP_BATCHES = 40  # Rows are sorted by length within windows of this many batches.
WARMUP_DIVISOR = 16
LABEL_WEIGHT = 0.1
TEMPERATURE = 4
TRANSFORMERS_IGNORE_INDEX = -100
UNREACHABLE_CHECKPOINT_INTERVAL = 10**9


class Contenders:
    """Has a method `run_<name>` for each contender. It trains a student until its `timer` ends the run."""

    def __init__(self, options: argparse.Namespace, case_name: str) -> None:
        self.options = options
        self.case_name = case_name
        self.case = CASES[case_name]
        self.task = RowProjects(ROWS_BY_NAME[case_name], options.data, options.workdir, is_short=False).task
        self.seed = 0
        self.distributed = init_distributed()
        self.dtype = self.distributed.resolve_dtype("auto")
        plan = self._create_plan()
        self.teacher_score = jobs.run_step_and_read_result(plan, "teacher")["best_score"]
        self.teacher_directory = plan.steps["teacher"].directory / "model"
        shards = ShardSet(plan.steps["shard-task"].directory)
        self.train_rows = shards.get_split("train").rows
        self.dev_set = EvaluationSet.from_shards(shards, "dev")
        self.teacher = serialization.load_model(self.teacher_directory)

    def _create_plan(self, **params: object) -> Plan:
        teacher = {"model": MINILM_L6} | self.case.teacher_settings
        return jobs.create_plan_from_params(
            self.options, f"{self.case_name}-peers", task=self.task.settings, teacher=teacher, seed=SEEDS[0], **params
        )

    def _compute_dev_score(self, student: Model) -> float:
        scores, _subtask_scores = compute_task_scores(student.eval(), self.dev_set, self.distributed, self.dtype)
        student.train()
        return scores[str(self.case.student_shape)]

    def run_stillhouse(self, timer: RunTimer, output_directory: Path, steps: int, **settings: object) -> None:
        round_settings = {"method": "kd", "student": str(self.case.student_shape), "steps": steps} | settings
        plan = self._create_plan(distill=[round_settings])
        spec = plan.steps["distill-1"].spec.model_copy(update={"seed": self.seed})
        timer.resume()
        trainer = distill.build_trainer(spec, output_directory)

        def compute_dev_score() -> float:
            return self._compute_dev_score(trainer.objective.student)

        class TimedEvaluationCallback(Callback):
            def on_step_end(self, trainer: Trainer, *_: object) -> None:
                timer.record_step(compute_dev_score, steps)

        trainer.callbacks = [
            TimedEvaluationCallback() if isinstance(callback, EvaluationCallback) else callback
            for callback in trainer.callbacks
        ]
        trainer.run()

    def _create_student(self, output_directory: Path) -> Any:
        """Return a transformers student whose weights are sliced from the teacher. It has no dropout."""
        shape = self.case.student_shape
        student = ElasticEncoder.create_student(self.teacher.config, [shape], self.teacher.config.head)
        initialize_random_weights(student)
        initialize_by_slicing(student, self.teacher)
        source_directory = self.teacher_directory
        serialization.save_pretrained_model(student, shape, output_directory, source_directory, source_directory)
        transformers_student = load_transformers_model(output_directory).train().requires_grad_()
        # Attention reads its dropout rate from such a module too.
        for module in transformers_student.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return self._apply_autocast(transformers_student)

    def _create_optimizer(
        self, student: Any, timer: RunTimer, directory: Path, lr: float, steps: int
    ) -> torch.optim.Optimizer:
        """Return an optimizer that reports each of its `steps` to `timer`."""

        def compute_dev_score() -> float:
            student.save_pretrained(directory)
            return self._compute_dev_score(serialization.load_model(directory))

        optimizer = torch.optim.AdamW(student.parameters(), lr, fused=True)
        optimizer.register_step_post_hook(lambda *_: timer.record_step(compute_dev_score, steps))
        return optimizer

    def _apply_autocast(self, model: Any) -> Any:
        """Fused attention is slow in bf16 on a CPU, so the peers get the eager one, as stillhouse does."""
        if self.dtype == torch.bfloat16:
            model.set_attn_implementation("eager")
            model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        return model

    def _load_teacher(self) -> Any:
        return self._apply_autocast(load_transformers_model(self.teacher_directory).to(self.dtype))

    def _build_labels(self, rows: PackedSequences) -> torch.Tensor:
        if not self.teacher.config.head.is_token_level:
            return torch.from_numpy(rows.labels)
        tags = torch.from_numpy(rows.pad_values(rows.tags, IGNORE_INDEX)).long()
        return tags.masked_fill(tags == IGNORE_INDEX, TRANSFORMERS_IGNORE_INDEX)

    def _create_batches(self, model: Any, epochs: float) -> list[dict]:
        """Return the batches of one epoch, or of a fraction of one, grouped by length."""
        row_count = round(min(epochs, 1) * len(self.train_rows))
        order = np.random.permutation(len(self.train_rows))[:row_count]
        window_indices = np.arange(row_count) // (LENGTH_GROUP_BATCHES * BATCH_SIZE)
        order = order[np.lexsort((self.train_rows.lengths[order], window_indices))]
        batches = [self.train_rows.take(order[start : start + BATCH_SIZE]) for start in range(0, row_count, BATCH_SIZE)]
        random.shuffle(batches)
        return [build_transformers_inputs(rows, model) | {"labels": self._build_labels(rows)} for rows in batches]

    def _list_hidden_matches(self, weight: float) -> list[dict]:
        """Return TextBrewer's matches of evenly spaced layers, from the embeddings to the last."""
        shape = self.case.student_shape
        config = self.teacher.config
        layer_stride = config.num_layers // shape.num_layers
        projection = ["linear", shape.hidden_size, config.hidden_size]
        match = {"feature": "hidden", "loss": "hidden_mse", "weight": weight, "proj": projection}
        return [{"layer_T": layer_stride * layer, "layer_S": layer} | match for layer in range(shape.num_layers + 1)]

    def run_textbrewer(
        self, timer: RunTimer, output_directory: Path, epochs: float, lr: float, hidden_weight: float = 0
    ) -> None:
        """The teacher's logits are cached over several epochs, which TextBrewer cannot do with hidden states."""
        teacher = self._load_teacher()
        student = self._create_student(output_directory)
        timer.resume()
        batches = self._create_batches(student, epochs)
        epoch_count = math.ceil(epochs)

        def extract_features(batch: dict, outputs: Any) -> dict:
            features = {"logits": outputs.logits.float(), "losses": outputs.loss}
            if batch["labels"].dim() == 2:
                features["logits_mask"] = batch["labels"] != TRANSFORMERS_IGNORE_INDEX
            if hidden_weight:
                features |= {"hidden": outputs.hidden_states, "inputs_mask": batch["attention_mask"]}
            return features

        distiller_class = textbrewer.GeneralDistiller if hidden_weight else textbrewer.BasicDistiller
        distillation_config = textbrewer.DistillationConfig(
            temperature=TEMPERATURE,
            kd_loss_weight=TEMPERATURE**2,
            hard_label_weight=LABEL_WEIGHT,
            is_caching_logits=epoch_count > 1 and not hidden_weight,
            intermediate_matches=self._list_hidden_matches(hidden_weight) if hidden_weight else None,
        )
        training_config = textbrewer.TrainingConfig(
            device="cpu", output_dir=str(output_directory), ckpt_epoch_frequency=UNREACHABLE_CHECKPOINT_INTERVAL
        )
        distiller = distiller_class(
            training_config, distillation_config, teacher, student, extract_features, extract_features
        )
        steps = epoch_count * len(batches)
        optimizer = self._create_optimizer(student, timer, output_directory, lr, steps)
        with distiller:
            distiller.train(
                optimizer, batches, epoch_count, max_grad_norm=1.0, output_hidden_states=bool(hidden_weight),
                scheduler_class=transformers.get_linear_schedule_with_warmup,
                scheduler_args={"num_warmup_steps": steps // WARMUP_DIVISOR, "num_training_steps": steps},
            )  # fmt: skip

    def run_silverspoon(self, timer: RunTimer, output_directory: Path, epochs: float, lr: float) -> None:
        """Unlike TextBrewer, silverspoon-kd cannot cache teacher outputs."""
        teacher = self._load_teacher()
        student = self._create_student(output_directory)
        timer.resume()
        batches = self._create_batches(student, epochs)
        epoch_count = math.ceil(epochs)
        steps = epoch_count * len(batches)
        optimizer = self._create_optimizer(student, timer, output_directory, lr, steps)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, steps // WARMUP_DIVISOR, steps)
        arguments = silverspoon_kd.TrainingArguments(
            output_dir=str(output_directory), num_train_epochs=epoch_count, per_device_train_batch_size=1,
            alpha=LABEL_WEIGHT, use_cpu=True, save_strategy="no", logging_strategy="no", report_to=[],
            disable_tqdm=True, remove_unused_columns=False,
        )  # fmt: skip
        silverspoon_kd.ResponseBasedDistiller(
            student,
            teacher,
            batches,
            data_collator=lambda batch_list: batch_list[0],
            args=arguments,
            soft_loss_fn="kl_div",
            soft_loss_fn_kwargs={"temperature": TEMPERATURE},
            optimizers=(optimizer, scheduler),
        ).train()
