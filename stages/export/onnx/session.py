"""Running ONNX files as a deployment would: with onnxruntime and tokenizers, and without torch."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from typing_extensions import override

from stages.core.cpu_quota import count_available_cores
from stages.data.images import load_pixels
from stages.data.sequences import IGNORE_INDEX, Array, PackedSequences
from stages.export.backend import InferenceSession, find_request_starts
from stages.export.onnx import row_isolation
from stages.model_config import HeadConfig
from stages.models.generation import generate_or_score_rows
from stages.tasks import Kind

InputFeed = dict[str, Array]

ERROR_LOG_SEVERITY = 3


def get_encoder_graph_path(decoder_path: Path) -> Path:
    """Return the path of an encoder-decoder's encoder graph."""
    return decoder_path.with_name(f"{decoder_path.stem}-encoder.onnx")


def get_image_graph_path(decoder_path: Path) -> Path:
    """Return the path of a vision-language model's image encoder graph."""
    return decoder_path.with_name(f"{decoder_path.stem}-image.onnx")


class OnnxSession(InferenceSession):
    """One ONNX graph on the CPU, with `thread_count` intra-op threads. `serialized_graph` replaces the file's."""

    def __init__(
        self,
        path: Path,
        thread_count: int = 1,
        serialized_graph: bytes | None = None,
        uses_memory_patterns: bool = True,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = ERROR_LOG_SEVERITY
        options.enable_mem_pattern = uses_memory_patterns
        # Threads that spin after a run would slow down the next model that is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.inference_session = onnxruntime.InferenceSession(
            serialized_graph or path, options, ["CPUExecutionProvider"]
        )
        self.path = path
        self.thread_count = thread_count
        self.input_names = [graph_input.name for graph_input in self.inference_session.get_inputs()]

    @override
    def load_batch_session(self) -> InferenceSession | None:
        proto = onnx.load(self.path, load_external_data=False)
        if row_isolation.has_operator(proto, row_isolation.UNFUSED_QUANTIZED_OPERATOR):
            return None
        if not row_isolation.has_operator(proto, row_isolation.FUSED_QUANTIZED_OPERATOR):
            return self
        if any(initializer.external_data for initializer in proto.graph.initializer):  # Too large to serialize.
            return None
        row_isolation.isolate_rows(proto)
        # Memory patterns are planned for each input shape, and batches without padding have many shapes.
        return OnnxSession(self.path, self.thread_count, proto.SerializeToString(), uses_memory_patterns=False)

    def build_input_feed(self, rows: PackedSequences) -> InputFeed:
        """Return the graph's inputs by name, as int64 arrays [batch, length] that are padded on the right."""
        flat_inputs = {
            "input_ids": rows.tokens,
            "attention_mask": np.ones_like(rows.tokens),
            "token_type_ids": rows.token_type_ids,
            "span_ids": rows.tags,
        }
        if len(rows) == 1:  # One row needs no padding, and `pad_values` takes as long as a small model's forward pass.
            return {name: flat_inputs[name][None].astype(np.int64) for name in self.input_names}
        feed = {}
        for name in self.input_names:
            padding_value = IGNORE_INDEX if name == "span_ids" else 0
            feed[name] = rows.pad_values(flat_inputs[name], padding_value)
        return feed

    def run(self, feed: InputFeed) -> Array:
        """Run the graph, and return its first output."""
        return self.inference_session.run(None, feed)[0]

    @override
    def prepare_request(
        self, rows: PackedSequences, kind: Kind | None, head: HeadConfig | None
    ) -> Callable[[], object]:
        return partial(self.run, self.build_input_feed(rows))

    @override
    def run_batch(self, rows: PackedSequences, kind: Kind, head: HeadConfig) -> list[Array]:
        outputs = list(self.run(self.build_input_feed(rows)))
        if head.is_token_level:
            # Keep the tagged positions for a vocabulary head, and every position except padding for other heads.
            token_values = rows.tags if head.type == "vocabulary" else rows.tokens
            masks = rows.split_by_sequence(token_values != IGNORE_INDEX)
            outputs = [output[: len(mask)][mask] for output, mask in zip(outputs, masks, strict=True)]
        return [kind.reduce_outputs(output) for output in outputs]

    @override
    def compute_outputs(
        self, rows: PackedSequences, batch_size: int, kind: Kind, head: HeadConfig, rank: int = 0, world_size: int = 1
    ) -> list[Array]:
        batch_starts = find_request_starts(rows, head)[::batch_size]
        batch_bounds = np.append(batch_starts, len(rows))

        def run_batches(batch_indices: Array) -> list[Array]:
            outputs = []
            for index in batch_indices:
                batch = rows.take(slice(batch_bounds[index], batch_bounds[index + 1]))
                outputs += self.run_batch(batch, kind, head)
            return outputs

        batch_indices_by_rank = np.array_split(np.arange(len(batch_starts)), world_size)
        local_batch_indices = batch_indices_by_rank[rank]
        worker_count = max(1, count_available_cores() // self.thread_count)
        with ThreadPoolExecutor(worker_count) as pool:
            outputs_by_worker = pool.map(run_batches, np.array_split(local_batch_indices, worker_count))
            return list(chain.from_iterable(outputs_by_worker))


class _VisionLanguageEncoderSession(OnnxSession):
    """The encoder of a vision-language model. Either every row of a batch has an image, or none has."""

    def __init__(self, decoder_path: Path, thread_count: int) -> None:
        super().__init__(get_encoder_graph_path(decoder_path), thread_count)
        self.input_names = ["input_ids", "attention_mask"]
        self.feature_size = self.inference_session.get_inputs()[-1].shape[2]  # Of [batch, patches, features].
        self.image_encoder = OnnxSession(get_image_graph_path(decoder_path), thread_count)
        pixel_input = self.image_encoder.inference_session.get_inputs()[0]  # [batch, 3, size, size]
        self.image_size = pixel_input.shape[2]
        metadata = self.image_encoder.inference_session.get_modelmeta().custom_metadata_map
        self.image_mean = np.array(json.loads(metadata["image_mean"]), np.float32)[:, None, None]
        self.image_std = np.array(json.loads(metadata["image_std"]), np.float32)[:, None, None]

    @override
    def build_input_feed(self, rows: PackedSequences) -> InputFeed:
        feed = super().build_input_feed(rows)
        if rows.has_image.any():
            pixels = load_pixels(list(rows.images), self.image_size) / np.float32(255)
            features = self.image_encoder.run({"pixel_values": (pixels - self.image_mean) / self.image_std})
        else:
            features = np.empty((len(rows), 0, self.feature_size), np.float32)
        image_mask = np.ones(features.shape[:2], np.int64)
        feed["attention_mask"] = np.hstack([image_mask, feed["attention_mask"]])
        feed["image_features"] = features
        return feed


class _OnnxDecoder:
    """A `DecoderProtocol` that encodes `source`, and keeps the key-value cache in the decoder's input feed."""

    def __init__(self, session: "Seq2SeqSession", source: PackedSequences) -> None:
        self.decoder_session = session.inference_session
        encoder_session = session.encoder.inference_session
        encoder_feed = session.encoder.build_input_feed(source)
        cross_attention_states = encoder_session.run(None, encoder_feed)

        self.feed = {"attention_mask": encoder_feed["attention_mask"]}
        self.past_names = []
        for output, state in zip(encoder_session.get_outputs(), cross_attention_states, strict=True):
            past_name = output.name.replace("cross", "past")
            self.feed[output.name] = state  # [batch, heads, source length, head size]
            self.feed[past_name] = state[:, :, :0]  # The self-attention cache starts with a length of 0.
            self.past_names.append(past_name)

    def step(self, tokens: Array) -> Array:
        feed = self.feed | {"decoder_input_ids": tokens.astype(np.int64)}
        logits, *present_states = self.decoder_session.run(None, feed)
        self.feed.update(zip(self.past_names, present_states, strict=True))
        return logits

    def reorder_cache(self, rows: Array) -> None:
        self.feed = {name: value[rows] for name, value in self.feed.items()}


def _split_by_image_presence(rows: PackedSequences) -> list[PackedSequences]:
    """Split `rows` into consecutive groups in which every row has an image, or none has."""
    boundaries = np.flatnonzero(np.diff(rows.has_image)) + 1
    if len(boundaries) == 0:
        return [rows]
    return [rows.take(indices) for indices in np.split(np.arange(len(rows)), boundaries)]


class Seq2SeqSession(OnnxSession):
    """The decoder graph at `path`, with the encoder graphs beside it. A request is a complete generation."""

    def __init__(self, path: Path, thread_count: int) -> None:
        super().__init__(path, thread_count)
        self.encoder: OnnxSession
        if get_image_graph_path(path).exists():
            self.encoder = _VisionLanguageEncoderSession(path, thread_count)
        else:
            self.encoder = OnnxSession(get_encoder_graph_path(path), thread_count)

    @override
    def load_batch_session(self) -> None:
        return None

    @override
    def prepare_request(
        self, rows: PackedSequences, kind: Kind | None, head: HeadConfig | None
    ) -> Callable[[], object]:
        assert kind and head
        return partial(self.run_batch, rows, kind, head)

    @override
    def run_batch(self, rows: PackedSequences, kind: Kind, head: HeadConfig) -> list[Array]:
        create_decoder = partial(_OnnxDecoder, self)
        outputs = []
        for group in _split_by_image_presence(rows):
            outputs += generate_or_score_rows(create_decoder, group, kind, head)
        return outputs


def open_session(path: Path, thread_count: int = 1) -> OnnxSession:
    """Load the model at `path`, as an encoder-decoder if an encoder graph is beside it."""
    if get_encoder_graph_path(path).exists():
        return Seq2SeqSession(path, thread_count)
    return OnnxSession(path, thread_count)
