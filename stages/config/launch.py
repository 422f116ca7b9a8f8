"""The `launch` section of a params file.

It is not hashed into cache keys. However, `fsdp` and `tensor_parallel` change the default `optimizer` of a round with a
transfer set from SOAP to AdamW, which changes that round's key.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from stages.config.base import BaseConfig, PositiveFloat, PositiveInt, StringTuple

PARALLELISM_ENV_VAR = "STILLHOUSE_LAYOUT"

StageName = Literal["annotate", "shard", "teacher", "distill", "prune", "evaluate", "export", "compare", "score"]


class ParallelismConfig(BaseConfig):
    """The launch settings that workers need. They are passed as JSON in PARALLELISM_ENV_VAR."""

    fsdp: bool = Field(default=False, description="Shard parameters, gradients and optimizer state across processes.")
    tensor_parallel: PositiveInt = Field(default=1, description="Number of processes that each layer is split across.")
    activation_checkpointing: bool = Field(
        default=False, description="Recompute activations in the backward pass to save memory."
    )
    cuda_graphs: bool = Field(default=True, description="Replay training steps as CUDA graphs, on a single GPU.")
    fused_kernels: bool = Field(
        default=False, description="Use fewer and concurrent kernels in CUDA graphs. Not yet fully tested on a GPU."
    )
    collective_timeout: float = Field(
        default=600, ge=1, le=7 * 24 * 3600, description="Timeout of a collective operation, in seconds."
    )


class SlurmResourcesConfig(BaseConfig):
    """The resources that a Slurm job requests. Unset values take the cluster's defaults."""

    partition: str | None = Field(default=None, description="The Slurm partition.")
    account: str | None = Field(default=None, description="The Slurm account.")
    minutes: PositiveInt | None = Field(default=None, description="The job's time limit, in minutes.")
    nodes: PositiveInt = Field(default=1, description="Number of nodes.")
    gpus: int = Field(
        default=0,
        ge=0,
        description="GPUs per node. A stage that uses no GPU requests none, unless its entry in `stages` does.",
    )
    cpus: PositiveInt | None = Field(default=None, description="CPUs per node.")
    memory_gb: PositiveFloat | None = Field(default=None, description="Memory per node, in gigabytes.")
    options: StringTuple = Field(
        default=(),
        description="Additional sbatch options, each as one word, such as `--qos=long`. A stage's options come after "
        "these.",
    )

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for option in options:
            if not option.startswith("-"):  # sbatch would interpret it as the script's path.
                raise ValueError("write each option as one word, such as `--qos=long`")
        return options


class SlurmConfig(SlurmResourcesConfig):
    """The default resources of every Slurm job, and overrides for single stages."""

    grace_seconds: int = Field(
        default=120, gt=0, le=65535, description="Seconds before the time limit at which a job checkpoints and stops."
    )
    stages: dict[StageName, SlurmResourcesConfig] = Field(
        default={},
        description="Overrides of the resource settings, by stage: `annotate`, `shard`, `teacher`, `distill`, `prune`, "
        "`evaluate`, `export`, `compare` or `score`.",
    )
    unset_variables: StringTuple = Field(
        default=(), description="Environment variables that jobs do not inherit, besides the annotator's API key."
    )

    @model_validator(mode="after")
    def _check_time_limits(self) -> Self:
        all_resources: list[SlurmResourcesConfig] = [self, *self.stages.values()]
        for resources in all_resources:
            if resources.minutes and 60 * resources.minutes <= self.grace_seconds:
                raise ValueError(f"`minutes` must be more than `grace_seconds`, which is {self.grace_seconds} s")
        return self


class LaunchConfig(ParallelismConfig):
    """Where and how steps run: locally, on a list of hosts, or under Slurm."""

    processes: Literal["auto"] | PositiveInt = Field(
        default="auto",
        description="Worker processes on each node. `auto` is one per usable GPU, or else one on all CPU cores.",
    )
    retries: int = Field(default=2, ge=0, le=20, description="Number of retries after a transient failure.")
    hosts: StringTuple = Field(default=(), description="The hosts to train on, as ssh destinations.")
    remote: StringTuple = Field(
        default=("ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10"),
        description="The command prefix that is called with a host and one line for a POSIX shell. It must forward "
        "standard input.",
    )
    port: Annotated[int, Field(gt=0, le=65535)] | None = Field(
        default=None,
        description="The rendezvous port. By default, a free one. Steps that share a fixed port run one at a time.",
    )
    interface: str | None = Field(
        default=None,
        description="The network interface between nodes. By default, the one with a route to the other hosts. Set it "
        "if `hosts` are only ssh aliases, or to use a faster network.",
    )
    node_timeout: float = Field(
        default=60, ge=2, description="Seconds without a heartbeat after which a node is considered lost."
    )
    slurm: SlurmConfig | None = Field(default=None, description="Submit each step as a Slurm job.")

    @field_validator("hosts")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        has_duplicates = len(set(hosts)) < len(hosts)
        # ssh would parse a leading hyphen as an option. The `split` test rejects whitespace and empty names.
        has_invalid_name = any(host.startswith("-") or host.split() != [host] for host in hosts)
        if has_duplicates or has_invalid_name:
            raise ValueError("use a list that names each host once, such as `[gpu1, me@gpu2]`")
        return hosts

    @model_validator(mode="after")
    def _check_single_launcher(self) -> Self:
        if self.hosts and self.slurm:
            raise ValueError("Slurm allocates the nodes: set `hosts` or `slurm`, not both")
        return self
