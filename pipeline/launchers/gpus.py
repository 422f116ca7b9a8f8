"""Deciding which of this machine's GPUs are usable, and selecting them for the workers."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from pipeline.launchers.protocol import parse_event
from stages.core.errors import RetryableError
from stages.core.process import set_parent_death_signal

CUDA_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
HIP_VARIABLE = "HIP_VISIBLE_DEVICES"
ROCR_VARIABLE = "ROCR_VISIBLE_DEVICES"
# A GPU driver is present if any of these exists.
DRIVER_PATHS = (
    Path("/dev/nvidiactl"),  # NVIDIA
    Path("/proc/driver/nvidia"),  # NVIDIA, whose device node may be created only on first use
    Path("/dev/dxg"),  # WSL2
    Path("/dev/kfd"),  # ROCm
    Path("/dev/nvmap"),  # Jetson
)
PROBE_COMMAND = (sys.executable, "-P", "-m", "stages.gpu_probe")
PROBE_TIMEOUT_SECONDS = 300
# Another process causes these errors, so the GPU still counts as usable.
TRANSIENT_ERRORS = ("out of memory", "busy or unavailable")


class ProbedDevice(BaseModel):
    """One device in a `ProbeReport`. `error` is empty unless the kernel failed."""

    name: str
    uuid: str
    error: str = ""


class ProbeReport(BaseModel):
    """The output of `stages.gpu_probe`. `error` is empty unless CUDA could not be initialized."""

    torch_version: str
    is_rocm: bool = False
    error: str = ""
    devices: list[ProbedDevice] = []


class Gpu(NamedTuple):
    """A usable GPU or MIG (Multi-Instance GPU) instance."""

    selector: str  # Its entry in CUDA_VISIBLE_DEVICES: an index or a UUID.
    identifier: str  # The name under which it is locked, normally its UUID.
    is_mig: bool = False


class GpuInventory(NamedTuple):
    """The usable GPUs, and warnings that explain why any others are excluded."""

    gpus: list[Gpu]
    warnings: list[str]


def parse_visible_devices(value: str) -> list[str]:
    """Parse CUDA_VISIBLE_DEVICES as CUDA does: an invalid entry ends the list, and a duplicate empties it."""
    selectors: list[str] = []
    for entry in value.split(","):
        selector = entry.strip()
        index_match = re.match(r"\+?([0-9]+)", selector)  # CUDA ignores any text after the digits.
        if index_match:
            selector = str(int(index_match[1]))
        elif not selector.startswith(("GPU-", "MIG-")):
            break
        if selector in selectors:
            return []
        selectors.append(selector)
    return selectors


def _list_selectors(report: ProbeReport, environment: Mapping[str, str]) -> list[str]:
    """Return the selectors in the order of `report.devices`. Those that CUDA did not enumerate come last."""
    if report.is_rocm and HIP_VARIABLE in environment:
        return parse_visible_devices(environment[HIP_VARIABLE])
    if CUDA_DEVICES_VARIABLE in environment:
        return parse_visible_devices(environment[CUDA_DEVICES_VARIABLE])
    return [str(index) for index in range(len(report.devices))]


def _get_device_identifier(
    device: ProbedDevice, selector: str, report: ProbeReport, environment: Mapping[str, str]
) -> str:
    """Return the name under which `device` is locked: its UUID, if that identifies it uniquely."""
    if selector.startswith("MIG-"):  # CUDA may report the UUID of the parent GPU.
        return selector
    is_placeholder = not device.uuid.strip("0-")  # Empty or all zeros.
    is_duplicate = [other.uuid for other in report.devices].count(device.uuid) > 1
    if is_placeholder or is_duplicate:
        # Slurm numbers each job's GPUs from 0, so a selector is unique only together with the job ID.
        return f"{selector}-job{environment.get('SLURM_JOB_ID', '')}"
    return device.uuid


def select_usable_gpus(report: ProbeReport, environment: Mapping[str, str]) -> GpuInventory:
    """Decide which GPUs are usable, from the report of a probe that ran with `environment`.

    MIG instances are returned only if no physical GPU is usable.
    """
    if report.error:
        return GpuInventory([], [f"A GPU driver is present, but torch {report.torch_version} failed: {report.error}"])
    selectors = _list_selectors(report, environment)
    gpus: list[Gpu] = []
    warnings: list[str] = []
    for selector, device in zip(selectors, report.devices, strict=False):
        is_transient = any(text in device.error for text in TRANSIENT_ERRORS)
        if device.error and not is_transient:
            warnings.append(
                f"GPU {selector} ({device.name}) cannot run a kernel of torch {report.torch_version}: {device.error}"
            )
            continue
        is_mig = selector.startswith("MIG-") or " MIG " in device.name
        identifier = _get_device_identifier(device, selector, report, environment)
        gpus.append(Gpu(selector, identifier, is_mig))
    physical_gpus = [gpu for gpu in gpus if not gpu.is_mig]
    if physical_gpus:
        return GpuInventory(physical_gpus, warnings)
    if gpus:  # CUDA may enumerate only the first MIG instance. Another step can use any of the others.
        unprobed_selectors = selectors[len(report.devices) :]
        gpus += [Gpu(selector, selector, is_mig=True) for selector in unprobed_selectors if selector.startswith("MIG-")]
    return GpuInventory(gpus, warnings)


def run_probe(skipped_uuids: Sequence[str]) -> ProbeReport:
    """Run `stages.gpu_probe` in a subprocess, so that this process neither imports torch nor initializes CUDA."""
    remedy = f"Check the GPU driver and the torch installation, or set {CUDA_DEVICES_VARIABLE}='' to use the CPU."
    try:
        probe = subprocess.run(
            [*PROBE_COMMAND, *skipped_uuids],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_TIMEOUT_SECONDS,
            preexec_fn=set_parent_death_signal,
        )
    except subprocess.TimeoutExpired:
        raise RetryableError(f"The GPU probe timed out after {PROBE_TIMEOUT_SECONDS} s. {remedy}") from None
    for line in probe.stdout.splitlines():
        event = parse_event(line)
        if event:
            return ProbeReport.model_validate(event)
    last_error_line = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise RetryableError(f"The GPU probe exited with status {probe.returncode}. {last_error_line}\n{remedy}")


def detect_gpus(skipped_uuids: Sequence[str] = ()) -> GpuInventory:
    """Return the usable GPUs. The probe runs only if there is a driver and CUDA_VISIBLE_DEVICES selects a device.

    The GPUs in `skipped_uuids` count as usable without running a kernel.
    """
    if not any(path.exists() for path in DRIVER_PATHS):
        return GpuInventory([], [])
    visible_devices = os.environ.get(CUDA_DEVICES_VARIABLE)
    if visible_devices in ("", "-1"):
        return GpuInventory([], [])
    if visible_devices is not None and not parse_visible_devices(visible_devices):
        warning = (
            f"{CUDA_DEVICES_VARIABLE}={visible_devices} selects no GPU: its first entry is invalid, or one is repeated."
        )
        return GpuInventory([], [warning])
    return select_usable_gpus(run_probe(skipped_uuids), os.environ)


def build_visibility_environment(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to `environment` so that a worker sees exactly `gpus`."""
    visible_devices = ",".join(gpu.selector for gpu in gpus)
    variables = {CUDA_DEVICES_VARIABLE: visible_devices}
    if HIP_VARIABLE in environment or ROCR_VARIABLE in environment:  # On ROCm, either overrides CUDA_DEVICES_VARIABLE.
        variables[HIP_VARIABLE] = visible_devices
    return variables
