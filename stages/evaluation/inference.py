"""A torch model's outputs and scores on an evaluation set. Each row is run once, whatever the world size."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.core.phases import report_phase
from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences
from stages.distributed.context import DistributedContext
from stages.evaluation.inference_batches import compute_with_oom_retry, split_into_batches
from stages.model_config import HeadConfig
from stages.models.architectures.incremental_decoder import ElasticDecoder
from stages.models.base import Model
from stages.models.batch import Batch
from stages.models.generation import generate_or_score_rows
from stages.tasks import Kind
from stages.tasks.evaluation_set import EvaluationSet

OutputsByRow = dict[int, tuple[Array, ...]]  # By row index, with one array for each subnet.


def _split_logits_by_row(logits: Tensor, rows: PackedSequences, batch: Batch, head: HeadConfig) -> list[Array]:
    """Return each row's logits.

    `logits` is [tagged positions, vocabulary] for a vocabulary head, [positions, outputs] for another token-level
    head, and otherwise [rows, outputs].
    """
    if head.type == "vocabulary":
        tagged_counts = np.add.reduceat(rows.tags != IGNORE_INDEX, rows.start_offsets)  # [rows]
        return np.split(logits.cpu().numpy(), np.cumsum(tagged_counts)[:-1])
    if head.is_token_level:
        return rows.split_by_sequence(batch.remove_padding(logits).cpu().numpy())
    return list(logits.cpu().numpy())


def _run_encoder(model: Any, rows: PackedSequences, kind: Kind, dtype: torch.dtype) -> Iterator[list[Array]]:
    """Yield, for each subnet, `kind.reduce_outputs` of each row's logits."""
    batch = Batch.from_sequences(rows, model.device, dtype).to(model.device)
    logits_by_shape = model(batch).logits
    for shape in model.shapes:
        logits = model.apply_crf(logits_by_shape[shape], batch).float()
        logits_by_row = _split_logits_by_row(logits, rows, batch, model.config.head)
        yield [kind.reduce_outputs(row_logits) for row_logits in logits_by_row]


def _run_seq2seq(model: Any, rows: PackedSequences, kind: Kind, dtype: torch.dtype) -> Iterator[list[Array]]:
    """Yield each subnet's generated tokens or log-likelihoods, by row."""
    for shape in model.shapes:
        create_decoder = partial(ElasticDecoder, model, shape, dtype)
        yield generate_or_score_rows(create_decoder, rows, kind, model.config.head)


@torch.no_grad()
def compute_row_outputs(
    model: Model, eval_set: EvaluationSet, distributed: DistributedContext, dtype: torch.dtype
) -> list[list[Array]]:
    """Run `model` on `eval_set`, with the batches divided among the ranks. Every rank must call this.

    Returns:
        The outputs that `eval_set.decode_predictions` takes, indexed by subnet, as in `model.shapes`, and then by row.
    """
    rows = eval_set.rows
    generation = eval_set.kind.generation
    run_model = _run_seq2seq if model.config.decoder else _run_encoder

    def compute_batch_outputs(row_indices: Array) -> OutputsByRow:
        outputs_by_subnet = list(run_model(model, rows.take(row_indices), eval_set.kind, dtype))
        outputs_by_row = zip(*outputs_by_subnet, strict=True)
        return dict(zip(row_indices.tolist(), outputs_by_row, strict=True))

    batches = split_into_batches(rows, model, distributed, dtype, generation.beams, generation.max_length or 0)
    completed_counts = np.cumsum([len(row_indices) for row_indices in batches])
    local_outputs: OutputsByRow = {}
    with report_phase(f"Running the {model.config.shape} model", len(rows), "rows") as phase:
        for batch_index in distributed.iterate_local_batches(range(len(batches))):
            for outputs in compute_with_oom_retry(compute_batch_outputs, batches[batch_index], [model], distributed):
                local_outputs.update(outputs)
            phase.completed_count = int(completed_counts[batch_index])

    all_outputs: OutputsByRow = {}
    for rank_outputs in distributed.all_gather_object(local_outputs, "gathering a model's outputs"):
        all_outputs.update(rank_outputs)
    outputs_by_subnet = []
    for subnet_index in range(len(model.shapes)):
        outputs_by_subnet.append([all_outputs[row_index][subnet_index] for row_index in range(len(rows))])
    return outputs_by_subnet


def compute_task_scores(
    model: Model, eval_set: EvaluationSet, distributed: DistributedContext, dtype: torch.dtype
) -> tuple[dict[str, float], dict[str, float]]:
    """Score `model` on `eval_set`. Every rank must call this.

    Returns:
        Each subnet's primary metric, keyed by `str(shape)`, and the largest subnet's median score on each task of a
        mixture, keyed by `score/NAME`.
    """
    outputs_by_subnet = compute_row_outputs(model, eval_set, distributed, dtype)
    predictions_by_subnet = [eval_set.decode_predictions(outputs) for outputs in outputs_by_subnet]
    subtasks = eval_set.compute_subtask_scores(predictions_by_subnet[0])
    subtask_scores = {f"score/{name}": subtask["median"] for name, subtask in subtasks.items()}
    scores = {}
    for shape, predictions in zip(model.shapes, predictions_by_subnet, strict=True):
        scores[str(shape)] = eval_set.compute_primary_score(predictions)
    return scores, subtask_scores
