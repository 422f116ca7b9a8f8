"""Rewriting an int8 graph in memory, so that a row's outputs do not depend on the other rows of its batch.

`DynamicQuantizeMatMul` computes one activation scale for its whole input. Inside a `Scan` over the batch axis it
computes one for each row, exactly as at a batch size of 1, while its weights stay in the CPU cache for the whole batch.
"""

from collections import Counter
from itertools import pairwise

import onnx
from onnx import TensorProto, helper

FUSED_QUANTIZED_OPERATOR = "DynamicQuantizeMatMul"
UNFUSED_QUANTIZED_OPERATOR = "DynamicQuantizeLinear"  # In a traced graph.
# These share one `Scan`, which saves an iteration's overhead and two copies of the widest activations.
FEED_FORWARD_OPERATORS = (FUSED_QUANTIZED_OPERATOR, "Gelu", FUSED_QUANTIZED_OPERATOR)


def has_operator(proto: onnx.ModelProto, operator: str) -> bool:
    """Return True if the main graph has a node of the type `operator`."""
    return any(node.op_type == operator for node in proto.graph.node)


def _count_scan_nodes(nodes: list[onnx.NodeProto], consumer_counts: Counter[str]) -> int:
    """Return how many of the first `nodes` share a `Scan`: 3 for a feed-forward block, and otherwise 1."""
    block = nodes[: len(FEED_FORWARD_OPERATORS)]
    if tuple(node.op_type for node in block) != FEED_FORWARD_OPERATORS:
        return 1
    for producer, consumer in pairwise(block):
        if producer.output[0] != consumer.input[0] or consumer_counts[producer.output[0]] > 1:
            return 1
    return len(block)


def _create_row_scan(nodes: list[onnx.NodeProto], weights: list[TensorProto]) -> onnx.NodeProto:
    """Return a node that applies the chain `nodes` to each [length, features] slice of a batch. It edits `nodes`."""
    batch_input = nodes[0].input[0]
    batch_output = nodes[-1].output[0]
    row_input = helper.make_tensor_value_info(f"{batch_output}_row_input", TensorProto.FLOAT, [None, None])
    row_output = helper.make_tensor_value_info(f"{batch_output}_row_output", TensorProto.FLOAT, [None, None])
    nodes[0].input[0] = row_input.name
    nodes[-1].output[0] = row_output.name
    body = helper.make_graph(nodes, f"{batch_output}_row", [row_input], [row_output], weights)
    return helper.make_node("Scan", [batch_input], [batch_output], body=body, num_scan_inputs=1)


def isolate_rows(proto: onnx.ModelProto) -> None:
    """Put each `FUSED_QUANTIZED_OPERATOR` node in a `Scan` that owns its weights. Batches must have no padding."""
    graph = proto.graph
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    consumer_counts = Counter(name for node in graph.node for name in node.input)
    node_index = 0
    while node_index < len(graph.node):
        if graph.node[node_index].op_type == FUSED_QUANTIZED_OPERATOR:
            end_index = node_index + _count_scan_nodes(graph.node[node_index:], consumer_counts)
            scan_nodes = graph.node[node_index:end_index]
            weights = [initializers.pop(name) for node in scan_nodes for name in node.input[1:] if name]
            graph.node[node_index].CopyFrom(_create_row_scan(scan_nodes, weights))
            del graph.node[node_index + 1 : end_index]
        node_index += 1
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in initializers:
            del graph.initializer[index]
