"""`python -m stages.gpu_probe [UUID...]` runs a kernel on each visible GPU, and reports the results as an event.

The UUID arguments name GPUs that another step has locked. They are listed without running a kernel.
`pipeline.launchers.gpus` interprets the report.
"""

import sys
from collections.abc import Collection
from typing import NotRequired, TypedDict

import torch

from stages.core.events import emit_event


class DeviceResult(TypedDict):
    """One GPU. `error` is empty unless the kernel failed."""

    name: str
    uuid: str
    error: str


class ProbeResult(TypedDict):
    """The fields of the event. It has `error` if CUDA could not be initialized, and otherwise `devices`."""

    torch_version: str
    is_rocm: bool
    error: NotRequired[str]
    devices: NotRequired[list[DeviceResult]]


def _format_error(error: Exception) -> str:
    """Return the first line of the message. The other lines of a CUDA error are generic debugging advice."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line or type(error).__name__


def _probe_device(index: int, skipped_uuids: Collection[str]) -> DeviceResult:
    device = DeviceResult(name="unknown", uuid="", error="")
    try:
        properties = torch.cuda.get_device_properties(index)
        device["name"] = properties.name
        device["uuid"] = str(properties.uuid)
        if device["uuid"] not in skipped_uuids:
            torch.ones(8, device=f"cuda:{index}").sum().item()  # `item` synchronizes, which raises kernel errors.
    except RuntimeError as error:
        device["error"] = _format_error(error)
    return device


def probe_gpus(skipped_uuids: Collection[str]) -> ProbeResult:
    """Return the name, UUID and kernel error of each device in CUDA's order, or the error of initializing CUDA."""
    result = ProbeResult(torch_version=torch.__version__, is_rocm=bool(torch.version.hip))
    try:
        # Until CUDA is initialized, `device_count` queries NVML, which also counts GPUs that CUDA cannot use.
        torch.cuda.init()
    except Exception as error:  # AssertionError from a CPU build, RuntimeError or DeferredCudaCallError otherwise.
        result["error"] = _format_error(error)
        return result
    result["devices"] = [_probe_device(index, skipped_uuids) for index in range(torch.cuda.device_count())]
    return result


if __name__ == "__main__":
    emit_event("gpus", **probe_gpus(sys.argv[1:]))
