"""An encoder as an ONNX graph of ONNX Runtime's fused operators, in fp32 or int8.

Building a graph directly takes milliseconds where tracing takes seconds, so every subnet can be timed as it would be
deployed. It also allows an optimization that no graph optimizer finds: a classifier's last layer computes only the
first token.
"""

import json
from pathlib import Path

from onnx import TensorProto

from stages.export.onnx.builder import (
    OMITTED_INPUT,
    OnnxGraphBuilder,
    TensorShapes,
    get_hub_output_names,
    get_output_name,
)
from stages.model_config import ModelConfig
from stages.models.architectures.bert import ElasticEncoder, EncoderLayer
from stages.models.layers.elastic import ElasticNorm

# Indices into the first dimension of `EncoderLayer.qkv`'s weight, [parts, outputs, inputs].
QUERY_PART = slice(0, 1)
KEY_VALUE_PARTS = slice(1, 3)


class _EncoderGraphBuilder(OnnxGraphBuilder):
    """Builds the graph of an encoder with one shape. Hidden states are [batch, length, hidden]."""

    def __init__(self, model: ElasticEncoder, int8: bool) -> None:
        super().__init__(int8)
        self.model = model
        self.config = model.config

    def add_model(self, uses_token_type_ids: bool, has_hub_outputs: bool) -> TensorShapes:
        """Add the embeddings, the layers and the head, and return the names and shapes of the outputs."""
        head = self.config.head
        x = self._add_embeddings(uses_token_type_ids)
        mask = self.add_node("Cast", "attention_mask", to=TensorProto.INT32)
        *earlier_layers, last_layer = self.model.layers
        for layer in earlier_layers:
            x = self._add_layer(x, mask, layer, first_token_only=False)
        uses_first_token_only = head is not None and head.uses_first_token_only
        states = self._add_layer(x, mask, last_layer, uses_first_token_only)

        outputs: dict[str, list[str | int]] = {}
        if has_hub_outputs and head and head.type == "embedding":
            if uses_first_token_only:
                self._add_other_tokens(states, x, mask, last_layer)
            else:
                self.add_node("Identity", states)
            self.rename_last_output("last_hidden_state")
            outputs["last_hidden_state"] = ["batch", "length", self.config.hidden_size]

        if uses_first_token_only:
            states = self.add_node("Squeeze", states, [1])
        head_output = self._add_head(states)
        if has_hub_outputs and head and head.type == "span":
            for index, name in enumerate(get_hub_output_names(head)):
                self.add_node("Gather", head_output, index, axis=2)
                self.rename_last_output(name)
                outputs[name] = ["batch", "length"]
        else:
            self.rename_tensor(head_output, get_output_name(head))
            outputs[get_output_name(head)] = _get_output_shape(self.config)
        return outputs

    def _add_other_tokens(self, first_state: str, x: str, mask: str, layer: EncoderLayer) -> str:
        """Append the other tokens' outputs of `layer` on `x` to `first_state` [batch, 1, hidden].

        The first token is taken from `first_state`, which Evaluate scored. Dynamic int8 quantization computes its
        activation scales over all tokens, so running `layer` on every token gives the first a different value.
        """
        all_states = self._add_layer(x, mask, layer, first_token_only=False)
        other_states = self.add_node("Slice", all_states, [1], [self.config.max_position_embeddings], [1])
        return self.add_node("Concat", first_state, other_states, axis=1)

    def _add_residual_norm(self, x: str, residual: str, norm: ElasticNorm) -> str:
        """Compute `norm(x + residual)`."""
        width_key = str(self.config.hidden_size)
        weight = norm.gains[width_key].data.numpy()
        bias = norm.biases[width_key].data.numpy()
        # On a CPU, `SkipLayerNormalization` is slower than these two nodes. ONNX Runtime would fuse `Add` into it.
        total = self.add_node("Sum", x, residual)
        return self.add_node("LayerNormalization", total, weight, bias, epsilon=norm.eps)

    def _add_embeddings(self, uses_token_type_ids: bool) -> str:
        model = self.model
        token_embeddings = self.add_embedding_lookup(model.words.get_full_weight().numpy(), "input_ids")
        position_table = model.positions.data
        if not uses_token_type_ids:  # Every token has type 0, so that embedding is folded into the table.
            position_table = position_table + model.segments.data[0]
        length = self.add_node("Shape", "input_ids", start=1)
        # Slice's inputs are data, starts, ends and axes. The result is [1, length, hidden].
        other_embeddings = self.add_node("Slice", position_table.numpy()[None], [0], length, [1])
        if uses_token_type_ids:
            type_embeddings = self.add_node("Gather", model.segments.data.numpy(), "token_type_ids")
            other_embeddings = self.add_node("Add", other_embeddings, type_embeddings)
        return self._add_residual_norm(token_embeddings, other_embeddings, model.norm)

    def _add_layer(self, x: str, mask: str, layer: EncoderLayer, first_token_only: bool) -> str:
        """Apply `layer` with the padding `mask` [batch, length]. `first_token_only` gives [batch, 1, hidden]."""
        if first_token_only:
            key_value = self.add_linear(x, layer.qkv, parts=KEY_VALUE_PARTS)
            key, value = self.add_node("Split", key_value, axis=2, output_count=2)
            x = self.add_node("Gather", x, [0], axis=1)
            query = self.add_linear(x, layer.qkv, parts=QUERY_PART)
        else:
            qkv = self.add_linear(x, layer.qkv)
            query, key, value = self.add_node("Split", qkv, axis=2, output_count=3)
        context = self.add_contrib_node(
            "MultiHeadAttention", query, key, value, OMITTED_INPUT, mask, num_heads=self.config.num_heads
        )
        attention_output = self.add_linear(context, layer.mix)
        x = self._add_residual_norm(x, attention_output, layer.mix_norm)

        intermediate = self.add_linear(x, layer.expand)
        intermediate = self.add_activation(intermediate, self.config.activation)
        feed_forward_output = self.add_linear(intermediate, layer.contract)
        return self._add_residual_norm(x, feed_forward_output, layer.out_norm)

    def _add_mean_pooling(self, x: str) -> str:
        """Average `x` over the tokens that are not padding, giving [batch, hidden]."""
        weights = self.add_node("Cast", "attention_mask", to=TensorProto.FLOAT)
        weights = self.add_node("Unsqueeze", weights, [1])
        weights = self.add_node("LpNormalization", weights, p=1)  # [batch, 1, length], each row summing to 1.
        pooled = self.add_node("MatMul", weights, x)
        return self.add_node("Squeeze", pooled, [1])

    def _add_head(self, x: str) -> str:
        """Apply the head to `x`, which is [batch, hidden] if the head uses only the first token."""
        head = self.model.heads[str(self.model.shapes[0])]
        if head.config is None:
            return x
        if head.config.pooling == "mean":
            x = self._add_mean_pooling(x)
        if head.pool and head.head_type != "embedding":
            x = self.add_linear(x, head.pool, keep_fp32=True)
            x = self.add_activation(x, head.activation.__name__)
        if head.head_type == "vocabulary":
            # A head belongs to one subnet, so its norm has parameters for one width.
            norm_weight = next(iter(head.norm.gains.values())).data.numpy()
            norm_bias = next(iter(head.norm.biases.values())).data.numpy()
            x = self.add_node("LayerNormalization", x, norm_weight, norm_bias, epsilon=head.norm.eps)
            return self.add_matmul(x, self.model.words.get_full_weight().numpy(), head.bias.data.numpy())
        if head.classify:
            x = self.add_linear(x, head.classify, keep_fp32=True)
        if head.config.tanh:
            x = self.add_node("Tanh", x)
        if head.config.normalize:
            x = self.add_node("LpNormalization", x, p=2)
        if head.config.truncate_dim:  # After normalization, as in sentence-transformers.
            x = self.add_node("Slice", x, [0], [head.config.truncate_dim], [1])
        return x


def _get_output_shape(config: ModelConfig) -> list[str | int]:
    if config.head is None:
        return ["batch", "length", config.hidden_size]
    output_size = config.output_size
    if config.head.truncate_dim:
        output_size = min(output_size, config.head.truncate_dim)
    if config.head.is_token_level:
        return ["batch", "length", output_size]
    return ["batch", output_size]


def write_encoder_graph(
    model: ElasticEncoder, path: Path, int8: bool, uses_token_type_ids: bool, has_hub_outputs: bool = False
) -> int:
    """Write `model` as one graph, whose inputs are [batch, length], and return its size in bytes.

    Its outputs are those of `get_hub_output_names` if `has_hub_outputs`, and otherwise that of `get_output_name`.
    """
    builder = _EncoderGraphBuilder(model, int8)
    outputs = builder.add_model(uses_token_type_ids, has_hub_outputs)

    input_names = ["input_ids", "attention_mask"]
    if uses_token_type_ids:
        input_names.append("token_type_ids")
    inputs = dict.fromkeys(input_names, ["batch", "length"])
    return builder.write_model(path, inputs, outputs, labels=json.dumps(model.config.labels))
