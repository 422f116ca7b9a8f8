"""The batch process of a Slurm job. It runs the step on the job's nodes, and requeues the job if it is interrupted."""

import os
import signal
import sys
from pathlib import Path

from typing_extensions import override

from pipeline.console.progress import ProgressReporter
from pipeline.launchers.launch_spec import LaunchSpec
from pipeline.launchers.protocol import DisplayEvent
from pipeline.launchers.signals import SignalInterrupt, get_worker_lock_timeout
from pipeline.launchers.slurm import find_active_slurm_job
from pipeline.launchers.slurm_jobs import run_slurm_command
from pipeline.launchers.ssh import NODE_COMMAND, PreemptedError, run_on_nodes
from pipeline.workspace.steps import (
    acquire_file_lock,
    get_lock_path,
    has_result_file,
    list_partial_outputs,
    wait_for_previous_workers,
)
from stages.core.errors import RetryableError, StillhouseError
from stages.core.events import emit_event
from stages.core.process import STOP_SIGNALS


class EventForwarder(ProgressReporter):
    """Writes events to the job's output file instead of displaying them. `SlurmJobMonitor` reads them from there."""

    @override
    def print_message(self, text: str) -> None:
        emit_event("message", text=text)

    @override
    def handle_event(self, event: DisplayEvent) -> str:
        if event["kind"] == "progress":
            emit_event(**event)
        return super().handle_event(event)

    @override
    def report_progress(self, line: str, percentage: int) -> None:
        pass  # `handle_event` has forwarded the progress event, and Luigi's process displays it.


def _build_srun_command(host: str) -> list[str]:
    options = ["--quiet", "--export=ALL", "--nodes=1", "--ntasks=1", f"--nodelist={host}"]
    cpu_count = os.environ.get("SLURM_CPUS_PER_TASK")
    if cpu_count:  # In some versions of Slurm, srun does not inherit this from the job.
        options.append(f"--cpus-per-task={cpu_count}")
    return ["srun", *options, *NODE_COMMAND]


def _run_step(launch_spec: LaunchSpec, forwarder: EventForwarder) -> None:
    """Wait for the workers of any earlier attempt, and run the step on the job's nodes unless it has a result."""
    directory = launch_spec.directory
    with acquire_file_lock(get_lock_path(directory, "slurm-job")):
        wait_for_previous_workers(directory, get_worker_lock_timeout(launch_spec.launch), forwarder.print_message)
        if has_result_file(directory):
            return
        node_list = os.environ["SLURM_JOB_NODELIST"]  # In Slurm's compressed form, such as node[1-4].
        hosts = run_slurm_command("scontrol", "show", "hostnames", node_list).split()
        # srun is used even for one node, because Slurm signals preemption only to srun's tasks.
        run_on_nodes(launch_spec, forwarder, hosts, _build_srun_command)


def _run_or_requeue(launch_spec: LaunchSpec) -> None:
    """Run the step, and requeue the job if it is preempted or reaches its time limit.

    SIGUSR1 announces the time limit, SIGTERM means preemption or scancel, and SIGINT is a Ctrl-C forwarded by Luigi.
    """
    forwarder = EventForwarder(launch_spec.name)
    initial_outputs = list_partial_outputs(launch_spec.directory)
    is_near_time_limit = False

    def handle_stop_signal(signal_number: int, _: object) -> None:
        raise SignalInterrupt(128 + signal_number)

    def handle_time_limit(*_: object) -> None:
        nonlocal is_near_time_limit
        is_near_time_limit = True
        signal.raise_signal(signal.SIGTERM)

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, handle_stop_signal)
    signal.signal(signal.SIGUSR1, handle_time_limit)
    try:
        _run_step(launch_spec, forwarder)
    except (SignalInterrupt, PreemptedError) as interruption:
        if isinstance(interruption, SignalInterrupt) and interruption.code == 128 + signal.SIGINT:
            return
        job = find_active_slurm_job(launch_spec.directory, local_cluster_only=True)
        # A job that is no longer running was cancelled, or Slurm is already requeueing it.
        if not job or job.state != "RUNNING":
            return
        if is_near_time_limit and list_partial_outputs(launch_spec.directory) == initial_outputs:
            raise StillhouseError(
                f"{launch_spec.name} reached its time limit without saving a checkpoint or a shard, so a requeued job "
                "would make no progress. Raise `launch.slurm.minutes`."
            ) from None
        cause = "The time limit is near" if is_near_time_limit else "Pre-empted"
        forwarder.print_message(f"{cause}. Requeueing Slurm job {job.id}.")
        run_slurm_command("scontrol", "requeue", job.id)


def main() -> None:
    """Run the step whose `LaunchSpec` is in the file `sys.argv[1]`. Report a failure as an event, with exit code 1."""
    try:
        launch_spec = LaunchSpec.model_validate_json(Path(sys.argv[1]).read_bytes())
        _run_or_requeue(launch_spec)
    except StillhouseError as error:
        emit_event("failure", text=str(error), retryable=isinstance(error, RetryableError))
        sys.exit(1)


if __name__ == "__main__":
    main()
