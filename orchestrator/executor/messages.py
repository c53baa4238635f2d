"""The messages between the driver, rank agents, fork servers and workers.

The driver runs the job. It starts a fork server, which forks one worker process per rank. Under a launcher, the driver
is rank 0's process, and each other process is a rank agent with its own fork server and one worker.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from orchestrator.engine.request import Request, RequestOutput
from orchestrator.external_engines.load_config import ExternalLoadConfig
from orchestrator.model.loader.tensor_resolver import ResolvedTensors
from orchestrator.model.spec import Spec
from orchestrator.plan import Plan


class NetworkMessage(msgspec.Struct, frozen=True, tag=True):
    """A message that may cross the network, where it is validated against its annotations."""


class PrepareForkServer(NetworkMessage, frozen=True):
    """To a fork server: load the kernels, and reply with `MachineInfo`."""

    dtype: str
    weight_dtype: str
    engine: str = "native"
    device: str = "cpu"
    debug: bool = False


class GpuInfo(NetworkMessage, frozen=True):
    device: str  # "cuda:N", where N indexes the visible devices
    uuid: str
    free_bytes: int
    throughput: tuple[float, float] | None = None  # measured FLOP/s and bytes/s


class MachineInfo(NetworkMessage, frozen=True):
    """From a fork server: the hardware that its workers can use."""

    core_count: int
    cpu_affinity: list[int]
    free_bytes: int
    core_throughput: tuple[float, float] | None  # one core's FLOP/s and bytes/s; None for device=cuda
    gpus: list[GpuInfo]  # under a launcher, only the GPU of this process's rank
    model_digests: dict[str, str] | None = None  # from a rank agent: of its local model files
    gpu_device_files: tuple[str, ...] = ()  # the /dev/nvidiaN files that the process may open


class RendezvousInfo(NetworkMessage, frozen=True):
    """Under a launcher: how the workers connect to each other. The lists are indexed by rank."""

    store_address: tuple[str, int]
    store_prefix: str  # separates this job's keys from those of earlier jobs
    node_indices: list[int]
    addresses: list[str]
    machines: list[MachineInfo]

    def list_ranks_sharing_cores(self, rank: int) -> list[int]:
        """List the ranks whose CPU affinity overlaps `rank`'s, including `rank`. Slurm may bind each task."""
        cpus = set(self.machines[rank].cpu_affinity)
        return [
            other_rank
            for other_rank, machine in enumerate(self.machines)
            if self.node_indices[other_rank] == self.node_indices[rank] and not cpus.isdisjoint(machine.cpu_affinity)
        ]


class StartWorkers(NamedTuple):
    """To a fork server: fork its workers. It holds local paths, and never crosses the network."""

    plan: Plan
    spec: Spec
    checkpoint: ResolvedTensors
    external_config: ExternalLoadConfig | None = None
    rendezvous: RendezvousInfo | None = None
    temporary_directory: Path | None = None  # the driver's; the fork server removes it if the driver is killed


class SetTokenBytes(NetworkMessage, frozen=True):
    """To a scheduler rank, before the first request with stop strings: the bytes of each token id."""

    token_bytes: list[bytes]


class UsageRequest(NetworkMessage, frozen=True):
    """To an idle scheduler rank: make every rank of its replica send `WorkerUsage`."""


class WorkerUsage(NetworkMessage, frozen=True):
    """From a worker, after loading and after each `UsageRequest`."""

    peak_bytes: int
    busy_seconds: float  # since the previous `WorkerUsage`


class WorkerProgress(NetworkMessage, frozen=True):
    """From a scheduler rank: the requests finished and tokens processed since the previous `WorkerProgress`."""

    outputs: list[RequestOutput]
    token_count: int


class WorkerWarning(NetworkMessage, frozen=True):
    """From a worker or fork server: a record of the "orchestrator" logger, to show to the user."""

    message: str


class WorkerFailure(NetworkMessage, frozen=True):
    message: str
    is_secondary: bool = False  # another rank's failure may have caused it, and is then reported instead
    traceback_text: str | None = None
    is_out_of_memory: bool = False


class InitWorker(NetworkMessage, frozen=True):
    """To a rank agent: start a fork server, locate the model files, and reply with `MachineInfo`."""

    config: dict[str, Any]
    fork_server_config: PrepareForkServer
    timeout_seconds: float


class LoadModel(NetworkMessage, frozen=True):
    """To a rank agent: start its worker on its local model files."""

    plan: Plan
    rendezvous: RendezvousInfo


class StopWorker(NetworkMessage, frozen=True):
    """To a rank agent: stop its worker. Another `InitWorker` may follow."""


class BroadcastResult(NetworkMessage, frozen=True):
    """To a rank agent in the Python API: a value that rank 0 returns to its caller."""

    call_id: int | None  # None for the plan
    value: Any  # the plan, a list of result records, or None after a call's last list


class ShutdownAgent(NetworkMessage, frozen=True):
    """To a rank agent: rank 0 has finished all of its jobs."""

    exit_status: int
    error: str | None = None


class Envelope(NamedTuple):
    """Wraps every message between the driver and a rank agent."""

    session_id: int  # incremented by each `InitWorker`, so that a stopped worker's messages do not reach the next job
    message: (
        InitWorker
        | LoadModel
        | StopWorker
        | BroadcastResult
        | ShutdownAgent
        | list[Request]
        | SetTokenBytes
        | UsageRequest
        | MachineInfo
        | WorkerUsage
        | WorkerProgress
        | WorkerWarning
        | WorkerFailure
    )
