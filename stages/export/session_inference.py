"""An exported model's outputs on an evaluation set, with the batches divided among the ranks."""

from itertools import chain

from stages.data.sequences import Array
from stages.distributed.context import DistributedContext
from stages.export.backend import InferenceSession
from stages.models.base import Model
from stages.tasks.evaluation_set import EvaluationSet


def compute_session_outputs(
    session: InferenceSession, model: Model, batch_size: int, distributed: DistributedContext, eval_set: EvaluationSet
) -> list[Array]:
    """Run `session`, which is the export of `model`, on each row of `eval_set`. Every rank must call this."""
    head = model.config.head
    assert head
    with distributed.suspend_collective_timeout("running an ONNX graph"):
        local_outputs = session.compute_outputs(
            eval_set.rows, batch_size, eval_set.kind, head, distributed.rank, distributed.world_size
        )
    if model.crf:
        local_outputs = model.crf.compute_row_marginals(local_outputs)
    return list(chain.from_iterable(distributed.all_gather_object(local_outputs)))
