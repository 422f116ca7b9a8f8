"""Concurrent CUDA streams, for independent operations that are each too small to occupy a GPU."""

from collections.abc import Callable, Sequence

import torch

from stages.models.layers.kernels import is_fusion_enabled

STREAM_COUNT = 8  # Each takes a cuBLAS workspace of up to 32 MiB.


class StreamPool:
    """Runs independent calls on several streams, which a CUDA graph captures as parallel branches.

    On a CPU, or outside `enable_fusion`, it runs the calls in order.
    """

    def __init__(self, device: torch.device) -> None:
        stream_count = STREAM_COUNT if device.type == "cuda" else 0
        self.streams = [torch.cuda.Stream(device) for _ in range(stream_count)]

    def run_concurrently(self, calls: Sequence[Callable[[], None]]) -> None:
        """Queue `calls` after the current stream's earlier work and before its later work."""
        if not (self.streams and is_fusion_enabled()):
            for call in calls:
                call()
            return
        main_stream = torch.cuda.current_stream()
        for stream in self.streams:
            stream.wait_stream(main_stream)
        try:
            for index, stream in enumerate(self.streams):
                with torch.cuda.stream(stream):
                    for call in calls[index :: len(self.streams)]:
                        call()
        finally:  # A capture cannot end while a stream is not joined.
            for stream in self.streams:
                main_stream.wait_stream(stream)
