"""`python -m stages.fork_server MODULE` imports a module once, and runs its `main` in a child for each request.

Standard input is a Unix socket. A request carries two file descriptors: the child's input and its output. The server
replies with two lines: the child's PID, and later its exit code. The child reads its arguments, working directory and
environment from its input, as JSON. The client is `pipeline.launchers.fork_client`.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys

from stages.core.process import STOP_SIGNALS, set_parent_death_signal

STDIN_FD = 0
STDOUT_FD = 1
STDERR_FD = 2


def _set_up_child(input_fd: int, output_fd: int) -> None:
    """Redirect the standard streams, and apply the client's request. This blocks until the client has sent it."""
    set_parent_death_signal()
    os.setsid()
    os.dup2(input_fd, STDIN_FD)
    os.dup2(output_fd, STDOUT_FD)
    os.dup2(output_fd, STDERR_FD)
    os.close(input_fd)
    os.close(output_fd)
    request = json.load(sys.stdin)
    os.chdir(request["working_directory"])
    os.environ.update(request["environment"])
    sys.argv[1:] = request["arguments"]
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def main(module_name: str) -> None:
    """Import the module and its `PRELOADED_MODULES`, and serve one request at a time until the socket closes."""
    # The server's exit terminates its child (`set_parent_death_signal`). So the server blocks STOP_SIGNALS, which lets
    # the child save its checkpoint when all of a command's processes are signalled. The server exits with its parent.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    gc.disable()  # The objects that an import creates stay alive, so collecting during the import frees nothing.
    module = importlib.import_module(module_name)
    for preloaded_name in getattr(module, "PRELOADED_MODULES", ()):
        importlib.import_module(preloaded_name)
    gc.freeze()  # Later collections skip these objects, so a child does not copy their memory pages.
    gc.enable()

    server_socket = socket.socket(fileno=os.dup(STDIN_FD))
    while True:
        _message, child_fds, _flags, _address = socket.recv_fds(server_socket, bufsize=1, maxfds=2)
        if not child_fds:
            return
        child_pid = os.fork()
        if child_pid == 0:
            server_socket.close()
            _set_up_child(*child_fds)
            module.main()
            return
        for child_fd in child_fds:
            os.close(child_fd)
        server_socket.sendall(b"%d\n" % child_pid)
        _, wait_status = os.waitpid(child_pid, 0)
        server_socket.sendall(b"%d\n" % os.waitstatus_to_exitcode(wait_status))


if __name__ == "__main__":
    main(sys.argv[1])
