"""Running a step on other machines, through ssh or another command that starts a node agent on each.

The node agent, `pipeline.launchers.node_agent`, runs torchrun on its machine and relays the output.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import closing

from pipeline.console.progress import ProgressReporter
from pipeline.launchers.launch_spec import LaunchSpec
from pipeline.launchers.node_group import CommandBuilder, NodeGroup
from pipeline.launchers.output_parser import WorkerOutputParser
from pipeline.launchers.signals import defer_stop_signals
from pipeline.workspace.steps import has_result_file, wait_for_result
from stages.core.errors import RetryableError

NODE_COMMAND = (sys.executable, "-P", "-m", "pipeline.launchers.node_agent")
# These are passed on a command line, which other users can read, so they must not include credentials.
FORWARDED_ENV_PREFIXES = ("PYTHONPATH", "OMP_NUM_THREADS", "HF_HOME", "NCCL_", "GLOO_", "TORCH_", "PYTORCH_")


class PreemptedError(RetryableError):
    """A node received SIGTERM, as on preemption or a system shutdown, and its workers exited gracefully."""


def _raise_attempt_error(node_group: NodeGroup, hosts: Sequence[str]) -> None:
    """Raise the error for an attempt that wrote no result.json."""
    output_parser = node_group.output_parser
    preempted_hosts = [connection.host for connection in node_group.all_connections if connection.is_preempted]
    if preempted_hosts:
        message = f"SIGTERM stopped it on {', '.join(preempted_hosts)}. A retry or a rerun resumes it."
        raise output_parser.wrap_error(PreemptedError(message))
    if not node_group.has_started:
        raise output_parser.wrap_error(RetryableError(f"No node could be used. Check {', '.join(hosts)}."))

    for connection in node_group.active_connections:
        if connection.disconnect_reason and connection.exit_code is None:
            message = (
                f"The node {connection.host} was lost: {connection.disconnect_reason}. "
                "A retry or a rerun resumes on the reachable nodes."
            )
            output_parser.write_log_line(message)
            raise output_parser.wrap_error(RetryableError(message))

    failure_codes = (connection.exit_code for connection in node_group.active_connections if connection.exit_code)
    first_failure_code = next(failure_codes, 0)
    output_parser.check_torchrun_exit(first_failure_code)


def run_on_nodes(
    launch_spec: LaunchSpec, progress: ProgressReporter, hosts: Sequence[str], build_command: CommandBuilder
) -> None:
    """Run one attempt of a step on the usable `hosts`, or on the first usable one if the step is not distributed.

    Args:
        launch_spec: The step to run.
        progress: Receives the workers' events.
        hosts: The candidate nodes.
        build_command: Maps a host to a command that runs `NODE_COMMAND` there and forwards its standard streams.

    Raises:
        StillhouseError: If the step fails. It is a `RetryableError` if another attempt may succeed.
        SignalInterrupt: After SIGINT or SIGTERM, once the workers have exited.
    """
    # The groups are tried in order, and the step runs on the first one that connects.
    is_distributed = launch_spec.is_distributed
    host_groups = [hosts] if is_distributed else [[host] for host in hosts]

    output_parser = WorkerOutputParser(launch_spec, progress)
    node_group = NodeGroup(launch_spec, output_parser, build_command)
    with closing(node_group), defer_stop_signals(node_group.stop) as stop_signals:
        for host_group in host_groups:
            if stop_signals:
                break
            if node_group.connect_nodes(host_group):
                node_group.run_workers(stop_signals)
                break

    if node_group.has_started and all(connection.exit_code == 0 for connection in node_group.active_connections):
        wait_for_result(launch_spec.directory)
    if not has_result_file(launch_spec.directory):
        _raise_attempt_error(node_group, hosts)


def run_on_hosts(launch_spec: LaunchSpec, progress: ProgressReporter) -> None:
    """Run one attempt of a step on `launch.hosts`.

    `launch.remote` is called like ssh, with a host and a shell command. The step's paths are sent on standard input,
    so no shell interprets them.
    """
    launch = launch_spec.launch
    assignments = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(FORWARDED_ENV_PREFIXES)]
    shell_command = shlex.join(["exec", "env", *assignments, *NODE_COMMAND])
    run_on_nodes(launch_spec, progress, launch.hosts, lambda host: [*launch.remote, host, shell_command])
