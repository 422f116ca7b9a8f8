"""The elastic BERT encoder: a supernet whose subnets use the first layers and the leading channels of its weights.

In tensor shapes, `positions` is the number of token positions in a `Batch`, with all of its rows flattened.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from stages.config import ModelShape
from stages.data.sequences import Array
from stages.model_config import HeadConfig, ModelConfig
from stages.models.base import EncoderModel, LayerTrace, ModelOutputs
from stages.models.batch import Batch
from stages.models.features import LayerFeatures
from stages.models.layers.elastic import ElasticLinear, ElasticNorm, TokenEmbedding
from stages.models.layers.heads import TaskHead
from stages.models.layers.kernels import apply_dropout
from stages.models.layers.tensor_parallel import ShardingRole

DEFAULT_MAX_POSITIONS = 512
DEFAULT_FEED_FORWARD_RATIO = 4
INITIALIZER_STD = 0.02
QKV_PART_COUNT = 3  # The query, key and value projections are fused into one linear layer.


class EncoderLayer(nn.Module):
    """A post-norm transformer layer. The caller applies `qkv` and attention, so that `forward` can be compiled.

    Attributes:
        qkv: The fused query, key and value projections.
        mix: The attention's output projection.
        mix_norm: The LayerNorm after attention.
        expand: The feed-forward's up projection.
        contract: The feed-forward's down projection.
        out_norm: The LayerNorm after the feed-forward.

    Args:
        config: The configuration of the largest subnet.
        widths: The subnets' hidden sizes. Each has its own LayerNorm parameters.
    """

    def __init__(self, config: ModelConfig, widths: Sequence[int]) -> None:
        super().__init__()
        self.activation: Callable[[Tensor], Tensor] = getattr(F, config.activation)
        self.qkv = ElasticLinear(config.hidden_size, config.hidden_size, parts=QKV_PART_COUNT)
        self.mix = ElasticLinear(config.hidden_size, config.hidden_size)
        self.mix_norm = ElasticNorm(widths, config.norm_eps)
        self.expand = ElasticLinear(config.hidden_size, config.intermediate_size)
        self.contract = ElasticLinear(config.intermediate_size, config.hidden_size)
        self.out_norm = ElasticNorm(widths, config.norm_eps)

    def forward(
        self, states: Tensor, context: Tensor, width_key: str, intermediate_size: int, dropout_rate: float
    ) -> tuple[Tensor, Tensor]:
        """Apply the attention's output projection and the feed-forward, with their residuals and norms.

        Args:
            states: [positions, hidden_size], the layer's input. The residual stream stays in fp32.
            context: [positions, hidden_size], the attention's output, in the dtype of the matrix products.
            width_key: `str(hidden_size)`, which selects the norms' parameters.
            intermediate_size: The subnet's feed-forward size.
            dropout_rate: The dropout on both residual branches.

        Returns:
            The layer's output, [positions, hidden_size], in fp32 and in the dtype of the matrix products.
        """
        hidden_size = states.shape[1]
        attention_output = apply_dropout(self.mix(context, hidden_size), dropout_rate)
        states, cast_states = self.mix_norm.normalize_sum(states, attention_output, width_key)
        activations = self.activation(self.expand(cast_states, intermediate_size))
        feed_forward_output = apply_dropout(self.contract(activations, hidden_size), dropout_rate)
        return self.out_norm.normalize_sum(states, feed_forward_output, width_key)


class ElasticEncoder(EncoderModel):
    """A BERT-family encoder or supernet. Subnets share linear layers and embeddings, but not norms or heads.

    Attributes:
        widths: The subnets' hidden sizes, largest first.
        words: The token embedding.
        positions: [max_position_embeddings, hidden_size], the position embedding.
        segments: [token types, hidden_size], the token type embedding. One frozen row of zeros if there are no types.
        norm: The LayerNorm after the embeddings.
        layers: The layers of the deepest subnet.
        heads: Each subnet's head, keyed by `str(shape)`.
    """

    def __init__(self, config: ModelConfig, shapes: Sequence[ModelShape] = ()) -> None:
        super().__init__(config, shapes)
        self.widths = sorted({shape.hidden_size for shape in self.shapes}, reverse=True)
        self.words = TokenEmbedding(config.vocab_size, config.hidden_size)
        self.positions = nn.Parameter(torch.zeros(config.max_position_embeddings, config.hidden_size))
        token_type_table = torch.zeros(max(1, config.type_vocab_size), config.hidden_size)
        self.segments = nn.Parameter(token_type_table, requires_grad=bool(config.type_vocab_size))
        self.norm = ElasticNorm(self.widths, config.norm_eps)
        layers = [EncoderLayer(config, self.widths) for _ in range(config.num_layers)]
        self.layers: list[EncoderLayer] = nn.ModuleList(layers)  # type: ignore[assignment]
        heads = {str(shape): TaskHead(config, shape.hidden_size) for shape in self.shapes}
        self.heads: dict[str, TaskHead] = nn.ModuleDict(heads)  # type: ignore[assignment]

    @classmethod
    def create_student(
        cls,
        teacher: ModelConfig,
        shapes: Sequence[ModelShape],
        head: HeadConfig | None,
        max_length: int = 0,
        keep_feed_forward_ratio: bool = False,
    ) -> "ElasticEncoder":
        """Create a student with zero weights. It is a BERT model whatever the teacher's family.

        Args:
            teacher: The configuration that supplies the vocabulary and the attention head size.
            shapes: The subnets.
            head: The teacher's head. The student gets the closest head that BERT has.
            max_length: The longest input, in tokens. The position table has this many rows, but at least
                `DEFAULT_MAX_POSITIONS` and at most as many as the teacher's.
            keep_feed_forward_ratio: Whether to keep the teacher's ratio of feed-forward size to hidden size, for a
                student that is initialized with the teacher's weights.
        """
        largest_shape = max(shapes)
        hidden_size = largest_shape.hidden_size
        if keep_feed_forward_ratio:
            intermediate_size = teacher.get_intermediate_size(hidden_size)
        else:
            intermediate_size = DEFAULT_FEED_FORWARD_RATIO * hidden_size
        if head:
            head = head.to_student_head(teacher.hidden_size)
        position_count = max(max_length, DEFAULT_MAX_POSITIONS)
        config = replace(
            teacher,
            family="bert",
            num_layers=largest_shape.num_layers,
            hidden_size=hidden_size,
            num_heads=hidden_size // teacher.head_size,
            intermediate_size=intermediate_size,
            max_position_embeddings=min(teacher.max_position_embeddings, position_count),
            position_offset=0,
            decoder=None,
            type_vocab_size=max(1, teacher.type_vocab_size),
            activation="relu" if teacher.activation == "relu" else "gelu",
            head=head,
        )
        return cls(config, shapes)

    @override
    def count_parameters(self) -> int:
        config = self.config
        parameter_count = sum(parameter.numel() for parameter in self.parameters())
        # `parameters()` omits the token table, which is a buffer, and the `position_offset` unused rows with which
        # the saved position table begins.
        parameter_count += (config.vocab_size + config.position_offset) * config.hidden_size
        if not config.type_vocab_size:
            parameter_count -= config.hidden_size  # The placeholder row of `segments`.
        return parameter_count

    @override
    def freeze(self, dtype: torch.dtype) -> Self:
        for module in self.layers.modules():  # type: ignore[attr-defined]
            if isinstance(module, ElasticLinear):
                module.to(dtype)
        return self.eval().requires_grad_(False)

    @override
    def get_shardable_modules(self) -> dict[nn.Module, ShardingRole | None]:
        roles: dict[nn.Module, ShardingRole | None] = {self.words: None}
        for layer in self.layers:
            roles[layer.qkv] = "colwise"
            roles[layer.mix] = "rowwise"
            roles[layer.expand] = "colwise"
            roles[layer.contract] = "rowwise"
        return roles

    @override
    def compile_layers(self) -> None:
        # The layers share their compiled graphs, but each hidden size needs its own, and all count towards this limit.
        torch._dynamo.config.recompile_limit = 64
        for layer in self.layers:
            layer.compile()

    @override
    def set_trainable_tokens(self, token_ids: Array) -> None:
        self.words.set_trainable_tokens(token_ids)

    def trim_output_vocabulary(self, token_ids: Tensor) -> None:
        """Keep only the output biases of `token_ids`, to match a trimmed token embedding."""
        for head in self.heads.values():
            if head.head_type == "vocabulary":
                head.bias.data = head.bias.data[token_ids]

    @override
    def get_embedding_tables(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.words.get_full_weight(), self.positions.data, self.segments.data

    @override
    def get_layer_weights(self, layer_index: int) -> list[tuple[Tensor, Tensor]]:
        layer = self.layers[layer_index]
        linears = (layer.qkv, layer.mix, layer.expand, layer.contract)
        # [parts, output_size, input_size] to [parts * output_size, input_size].
        return [(linear.weight.flatten(0, 1), linear.bias.flatten()) for linear in linears]

    @override
    def get_output_linear(self, shape: ModelShape | None = None) -> tuple[nn.Module, Tensor, Tensor]:
        linear = self.heads[str(shape or self.shapes[0])].classify
        assert linear is not None
        return linear, linear.weight.data[0], linear.bias.data[0]  # Index 0 removes the `parts` dimension, of size 1.

    @override
    def trace_layers(self, batch: Batch) -> tuple[list[LayerTrace], Tensor]:
        width_key = str(self.config.hidden_size)
        embeddings = self.embed_inputs(batch).requires_grad_()  # A frozen model's traces then have gradients too.
        states = self.norm(embeddings, width_key)
        traces = []
        for layer in self.layers:
            context = batch.compute_self_attention(layer.qkv(states.to(batch.dtype)), self.head_size)
            feed_forward_input = layer.mix_norm(states + layer.mix(context), width_key)
            activations = layer.activation(layer.expand(feed_forward_input.to(batch.dtype)))
            traces.append(LayerTrace(states, context, feed_forward_input, activations))
            states = layer.out_norm(feed_forward_input + layer.contract(activations), width_key)
        return traces, states

    def embed_inputs(self, batch: Batch) -> Tensor:
        """Return the sum of the token, position and token type embeddings, [positions, largest hidden_size]."""
        return (
            self.words(batch.tokens)
            + self.positions.index_select(0, batch.positions)
            + self.segments.index_select(0, batch.token_type_ids)
        )

    def _run_layer(
        self, layer: EncoderLayer, states: Tensor, cast_states: Tensor, batch: Batch, first_token_only: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply attention and `layer` to `states`, [positions, hidden_size]. `cast_states` is that in `batch.dtype`.

        Returns:
            The two results of `layer`, which are [rows, hidden_size] if `first_token_only`, and its queries, keys and
            values, [positions, 3 * this rank's channels].
        """
        hidden_size = states.shape[1]
        qkv = layer.qkv(cast_states, hidden_size)
        context = batch.compute_self_attention(qkv, self.head_size, first_token_only)
        if first_token_only:
            states = batch.select_first_tokens(states)
        intermediate_size = self.config.get_intermediate_size(hidden_size)
        states, cast_states = layer(states, context, str(hidden_size), intermediate_size, self.active_dropout_rate)
        return states, cast_states, qkv

    @override
    def forward(
        self,
        batch: Batch,
        shapes: Sequence[ModelShape] = (),
        *,
        logits: bool = True,
        states: bool = False,
        qkv_layer: int | None = None,
        features: bool = False,
    ) -> ModelOutputs:
        """Run the subnets in `shapes`. `Model.forward` documents the arguments.

        There is one pass per hidden size. A shallower subnet takes its outputs from an intermediate layer of that pass.
        """
        shapes = shapes or self.shapes
        dropout_rate = self.active_dropout_rate
        head = self.config.head
        head_uses_first_token_only = head is not None and head.uses_first_token_only
        needs_all_positions = states or features or not head_uses_first_token_only
        needs_only_qkv = not (logits or states or features)
        embeddings = self.embed_inputs(batch)
        outputs = ModelOutputs()
        for hidden_size in sorted({shape.hidden_size for shape in shapes}, reverse=True):
            subnet_depths = {shape.num_layers for shape in shapes if shape.hidden_size == hidden_size}
            max_depth = max(subnet_depths)
            hidden_states = self.norm(embeddings[:, :hidden_size], str(hidden_size))
            hidden_states = apply_dropout(hidden_states, dropout_rate)
            cast_states = hidden_states.to(batch.dtype)
            layer_features = LayerFeatures(batch, self.head_size, [hidden_states])
            for depth, layer in zip(range(1, max_depth + 1), self.layers, strict=False):
                if depth == qkv_layer and needs_only_qkv:  # Skip the rest of this layer, and all later ones.
                    qkv = layer.qkv(cast_states, hidden_size)
                    return ModelOutputs(qkv=self.gather_heads(qkv, QKV_PART_COUNT))
                first_token_only = depth == max_depth and not needs_all_positions
                hidden_states, cast_states, qkv = self.call_layer(
                    self._run_layer, layer, hidden_states, cast_states, batch, first_token_only
                )
                if depth == qkv_layer:
                    outputs.qkv = self.gather_heads(qkv, QKV_PART_COUNT)
                if features:
                    layer_features.hidden_states.append(hidden_states)
                    layer_features.qkv.append(self.gather_heads(qkv, QKV_PART_COUNT))
                if depth not in subnet_depths:
                    continue
                shape = ModelShape(depth, hidden_size)
                if features:
                    outputs.features[shape] = {"encoder": layer_features.truncate_to_depth(depth)}
                if states:
                    outputs.states[shape] = hidden_states
                if logits:
                    subnet_head = self.heads[str(shape)]
                    outputs.logits[shape] = subnet_head(
                        hidden_states, batch, dropout_rate, self.words, first_token_only
                    )
        return outputs


def initialize_random_weights(root_module: nn.Module) -> None:
    """Apply BERT's normal initialization to the elastic linear layers and the embeddings in `root_module`."""
    for module in root_module.modules():
        if isinstance(module, ElasticLinear):
            nn.init.normal_(module.weight, std=INITIALIZER_STD)
        elif isinstance(module, TokenEmbedding):
            module.set_weight(torch.randn_like(module.table) * INITIALIZER_STD)
        for name, parameter in module.named_parameters(recurse=False):
            if name in ("positions", "segments"):  # The position and token type embedding tables.
                nn.init.normal_(parameter, std=INITIALIZER_STD)
