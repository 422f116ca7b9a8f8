"""`python -m stages.torchrun ARGUMENTS` runs torchrun with a longer shutdown timeout and a restricted bind address."""

import os
import signal
import socket
import sys
from contextlib import suppress

import psutil
from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing import api as multiprocessing_api

from stages.core.events import emit_event

SHUTDOWN_TIMEOUT_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
# The fork server imports these once. Otherwise each worker imports torch's compiler when it creates an optimizer.
PRELOADED_MODULES = ("torch._dynamo",)


def forward_stop_signals(shutdown_timeout: int) -> None:
    """Forward each stop signal to the workers, which then have `shutdown_timeout` seconds to save a checkpoint.

    torchrun's own handler kills the workers after a fixed 30 s in torch 2.11.
    """

    def kill_agent(*_: object) -> None:
        text = f"The workers did not exit within {shutdown_timeout} s of the stop signal, and were killed."
        emit_event("failure", text=text, retryable=False)
        signal.raise_signal(signal.SIGKILL)  # The workers then receive their parent-death signal.

    def forward_signal(signal_number: int, _: object) -> None:
        workers = psutil.Process().children()
        if not workers:
            sys.exit(128 + signal_number)  # The shell's exit code for termination by a signal.
        is_first_signal = signal.getsignal(signal.SIGALRM) is not kill_agent
        if is_first_signal:
            signal.signal(signal.SIGALRM, kill_agent)
            signal.alarm(shutdown_timeout)
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(signal_number)

    # torchrun installs this when it starts the workers. Until then the default action has to apply, since a Python
    # handler cannot run while the rendezvous blocks.
    multiprocessing_api._terminate_process_handler = forward_signal  # type: ignore[assignment]


def start_store_server(address: str, port: int) -> TCPStore:
    """Start the rendezvous server on `address` only. By default, a `TCPStore` listens on every interface.

    While the returned store is alive, torchrun's multi-tenant store for `port` reuses its server.
    """
    listener = socket.create_server((address, port))
    return TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def main() -> None:
    """Run torchrun with this process's command line."""
    arguments = run.parse_args(None)
    store_server = None
    if arguments.rdzv_backend == "static" and arguments.node_rank == 0:
        store_server = start_store_server(arguments.master_addr, arguments.master_port)
    forward_stop_signals(int(os.environ[SHUTDOWN_TIMEOUT_VARIABLE]))
    run.run(arguments)
    del store_server  # The reference kept the server alive until torchrun returned.


if __name__ == "__main__":
    main()
