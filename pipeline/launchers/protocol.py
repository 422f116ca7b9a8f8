"""The JSON messages that a launcher exchanges with workers and node agents.

Events travel to the launcher on standard output. Each is one line that `stages.core.events.emit_event` writes.
Requests travel to a node agent on its standard input, one per line. An empty line is a heartbeat.
"""

import json
from typing import Literal, TypedDict, cast

from stages.core.events import EVENT_PREFIX


class MessageEvent(TypedDict):
    """A line of text for the user."""

    kind: Literal["message"]
    text: str


class ProgressEvent(TypedDict):
    """Training has completed `step` of `total` optimizer steps, at `rate` tokens per second."""

    kind: Literal["progress"]
    step: int
    total: int
    loss: float
    rate: float


class FailureEvent(TypedDict):
    """The step has failed with the message `text`."""

    kind: Literal["failure"]
    text: str
    retryable: bool


class FinishedEvent(TypedDict):
    """Rank 0 has written result.json."""

    kind: Literal["finished"]


class NodeReply(TypedDict, total=False):
    """A node agent's reply to a request. Each request type documents the fields of its reply."""

    address: str
    port: int
    has_gpus: bool


class NodeStatus(TypedDict, total=False):
    """The fields of a `NodeEvent`. A heartbeat has none.

    Attributes:
        reply: The reply to the last request.
        abort_reason: Why the node agent is exiting early.
        exit_code: The exit code of the node's torchrun.
        is_preempted: Whether the node agent has received SIGTERM.
    """

    reply: NodeReply
    abort_reason: str
    exit_code: int
    is_preempted: bool


class NodeEvent(NodeStatus):
    """A heartbeat or a status update from a node agent."""

    kind: Literal["node"]


DisplayEvent = MessageEvent | ProgressEvent | FailureEvent
Event = DisplayEvent | FinishedEvent | NodeEvent


class ConfigureRequest(TypedDict):
    """The first request: a `LaunchSpec` as JSON, and the other hosts.

    The reply has the node's `address`, which is empty if it has no route to `peers`, and a rendezvous `port`.
    """

    launch_spec: str
    peers: list[str]


class ConnectRequest(TypedDict):
    """The second request: check that the master node, which has node rank 0, is reachable. The reply is empty."""

    master_address: str
    master_port: int
    is_master: bool


class AllocateRequest(TypedDict):
    """The third request: lock the devices and the rendezvous port. The reply has `has_gpus`."""

    node_count: int


class StartRequest(TypedDict):
    """The last request: start torchrun. The node agent reports its `exit_code` instead of a reply."""

    node_count: int
    node_rank: int


class StopRequest(TypedDict):
    """Valid at any time: send SIGTERM to torchrun, or exit if it has not started."""

    stop: Literal[True]


NodeRequest = ConfigureRequest | ConnectRequest | AllocateRequest | StartRequest | StopRequest


def parse_event(line: bytes) -> Event | None:
    """Return the event in `line`, or None if the line is ordinary output or is truncated."""
    if not line.startswith(EVENT_PREFIX.encode()):
        return None
    try:
        return cast(Event, dict(json.loads(line[len(EVENT_PREFIX) :])))
    except ValueError:  # A node can disconnect in the middle of a line.
        return None
