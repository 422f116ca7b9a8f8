"""Linear, normalization and embedding layers that run at any hidden size of a supernet."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stages.data.sequences import Array
from stages.models.layers.kernels import (
    compute_autograd_linear,
    compute_linear,
    compute_sliced_linear,
    is_fusion_enabled,
)
from stages.models.layers.tensor_parallel import ShardingRole, TensorParallelGroup
from stages.models.layers.triton_guard import TritonGuard

SOURCE_TABLE_STD = 0.05  # About that of BERT's embeddings, so that one learning rate suits every teacher.
NORM_KERNELS = TritonGuard("LayerNorm")


class ElasticLinear(nn.Module):
    """`parts` fused linear layers, such as Q, K and V, of which a subnet uses the leading rows and columns.

    Attributes:
        weight: [parts, output_size, input_size].
        bias: [parts, output_size].
        tensor_parallel_group: The group that `weight` is sharded over, or None without tensor parallelism.
        role: The dimension of `weight` that is sharded. It is set together with `tensor_parallel_group`.
    """

    tensor_parallel_group: TensorParallelGroup | None = None
    role: ShardingRole

    def __init__(self, input_size: int, output_size: int, parts: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(parts, output_size, input_size))
        self.bias = nn.Parameter(torch.zeros(parts, output_size))

    def forward(self, x: Tensor, output_size: int | None = None) -> Tensor:
        """Map [positions, input_size] to [positions, parts * output_size]. The default `output_size` is the largest."""
        if self.tensor_parallel_group:
            return self.tensor_parallel_group.compute_linear(x, self.weight, self.bias, self.role)
        return compute_sliced_linear(x, self.weight, self.bias, output_size or self.weight.shape[1])


class ElasticNorm(nn.Module):
    """LayerNorm, or RMSNorm if not `centered`, with separate parameters for each hidden size in `widths`.

    Attributes:
        gains: The elementwise scale (torch's `weight`), keyed by `str(width)`.
        biases: The elementwise bias, keyed by `str(width)`. Empty for RMSNorm.
    """

    def __init__(self, widths: Iterable[int], eps: float, centered: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.gains = nn.ParameterDict({str(width): torch.ones(width) for width in widths})
        self.biases = nn.ParameterDict({str(width): torch.zeros(width) for width in widths if centered})

    def forward(self, x: Tensor, width_key: str) -> Tensor:
        """Normalize [positions, width] with the parameters of `width_key`, which is `str(width)`."""
        if not self.biases:
            return F.rms_norm(x, x.shape[1:], self.gains[width_key], self.eps)
        return F.layer_norm(x, x.shape[1:], self.gains[width_key], self.biases[width_key], self.eps)

    def normalize_sum(self, residual: Tensor, branch: Tensor, width_key: str) -> tuple[Tensor, Tensor]:
        """Return the normalized `residual + branch`, and that result cast to the dtype of `branch`."""

        def run_kernel() -> tuple[Tensor, Tensor]:
            from stages.models.layers.norm_cuda import run_residual_norm

            return run_residual_norm(residual, branch, self.gains[width_key], self.biases[width_key], self.eps)

        if self.biases and is_fusion_enabled():
            outputs = NORM_KERNELS.run_kernels(run_kernel, [branch])
            if outputs is not None:
                return outputs
        output = self(residual + branch, width_key)
        return output, output.to(branch.dtype)


class TokenEmbedding(nn.Module):
    """An embedding table in which only the rows of tokens that occur in training are parameters.

    The other rows would get no gradient, yet updating them would dominate a small student's optimizer step.

    Attributes:
        table: [vocab_size, hidden_size], a buffer. `rows` supersedes it for trainable tokens.
        rows: [trainable tokens, hidden_size], the trainable embeddings. None until `set_trainable_tokens` is called.
        ids: [trainable tokens], the token ID of each of `rows`.
        slots: [vocab_size], each token's index in `rows`, or -1 if it is not trainable.
        source_table: [vocab_size, source_size], another model's embeddings. Only `add_projection` sets it.
        projection: [source_size, hidden_size], a trainable map from `source_table` that is added to the embeddings.
        tensor_parallel_group: The group that tied logits are sharded over, or None without tensor parallelism.
    """

    table: Tensor
    slots: Tensor
    ids: Tensor
    source_table: Tensor
    tensor_parallel_group: TensorParallelGroup | None = None

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(vocab_size, hidden_size))
        self.rows: nn.Parameter | None = None
        self.projection: nn.Parameter | None = None

    def add_projection(self, source_table: Tensor) -> None:
        """Add a trainable linear map of a teacher's embeddings, which starts at zero.

        All tokens share the map, so its updates also move the embeddings of tokens that do not occur in training.
        """
        centered = source_table[: len(self.table)].float() - source_table.float().mean(0)
        self.register_buffer("source_table", centered * (SOURCE_TABLE_STD / centered.std()), persistent=False)
        self.projection = nn.Parameter(torch.zeros(source_table.shape[1], self.table.shape[1]))

    def set_trainable_tokens(self, token_ids: Array) -> None:
        """Make the embeddings of the sorted `token_ids` a parameter."""
        self.register_buffer("ids", torch.from_numpy(token_ids).long(), persistent=False)
        self.register_buffer("slots", torch.full((len(self.table),), -1), persistent=False)
        self.slots[self.ids] = torch.arange(len(self.ids))
        self.rows = nn.Parameter(self.table[self.ids])

    def set_weight(self, table: Tensor) -> None:
        """Overwrite all embeddings, trainable or not, with `table`, [vocab_size, hidden_size]."""
        self.table.copy_(table)
        if self.rows is not None:
            self.rows.data.copy_(self.table[self.ids])

    def get_full_weight(self) -> Tensor:
        """Return the current embeddings, [vocab_size, hidden_size], detached from autograd."""
        weight = self._merge_trainable_rows().detach()
        if self.projection is None:
            return weight
        return weight + compute_linear(self.source_table, self.projection.detach().T)

    def _merge_trainable_rows(self) -> Tensor:
        if self.rows is None:
            return self.table
        if len(self.rows) == len(self.table):  # Every token is trainable, and `ids` is sorted.
            return self.rows
        return self.table.index_copy(0, self.ids, self.rows)

    def forward(self, x: Tensor, project_to_vocabulary: bool = False) -> Tensor:
        """Map token IDs, [positions], to embeddings, [positions, hidden_size].

        With `project_to_vocabulary`, map states, [positions, width], to a tied head's logits, [positions, vocab_size].
        That direction does not support `add_projection`. Both directions go through `forward` because FSDP gathers
        the table in a forward hook.
        """
        if not project_to_vocabulary:
            embeddings = self._embed_tokens(x)
            if self.projection is None:
                return embeddings
            return embeddings + compute_autograd_linear(self.source_table.index_select(0, x), self.projection.T)
        weight = self._merge_trainable_rows()[:, : x.shape[1]]
        if self.tensor_parallel_group:
            return self.tensor_parallel_group.compute_vocabulary_logits(x, weight)
        return compute_autograd_linear(x, weight)

    def _embed_tokens(self, token_ids: Tensor) -> Tensor:
        if self.rows is None:
            return self.table.index_select(0, token_ids)
        row_indices = self.slots[token_ids]  # [positions], -1 for a token that is not trainable.
        trainable_embeddings = self.rows.index_select(0, row_indices.clamp(min=0))
        is_trainable = row_indices[:, None] >= 0
        return torch.where(is_trainable, trainable_embeddings, self.table.index_select(0, token_ids))
