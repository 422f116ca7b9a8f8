"""Properties and settings of the current process."""

import atexit
import ctypes
import gc
import platform
import re
import signal
import sys
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)  # These stop a step after it has saved a checkpoint.
# At Python's default threshold of 700, garbage collection takes a third of a large library's import time.
GC_THRESHOLD = 30_000
THREAD_SWITCH_INTERVAL_SECONDS = 0.0002
PR_SET_PDEATHSIG = 1
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MAX_HEAP_ALLOCATION_BYTES = 2**25  # The largest value that glibc accepts.
MAX_RETAINED_BYTES = 2**28


def get_processor_name() -> str:
    """Return the CPU model name, or the machine architecture if /proc/cpuinfo does not give one."""
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text())
        if match:
            return match[1]
    return platform.machine()


def reduce_garbage_collection() -> None:
    """Collect less often, and skip the objects that exist now. The interpreter's final collection skips all."""
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)


def reduce_thread_switch_interval() -> None:
    """Hand over the GIL sooner. By default, a thread waits 5 ms for it between native calls while another has it."""
    sys.setswitchinterval(THREAD_SWITCH_INTERVAL_SECONDS)


def retain_freed_memory() -> None:
    """Have glibc reuse freed blocks. By default it returns them to the kernel, and each step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_HEAP_ALLOCATION_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_BYTES)


def set_parent_death_signal() -> None:
    """Have the kernel kill this process when its parent exits, so that no orphan keeps writing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
