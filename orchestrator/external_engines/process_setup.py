"""Prepares processes for an external engine: environment variables, imports and the process group."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from orchestrator.distributed.timeouts import COLLECTIVE_TIMEOUT

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2
_ENGINE_MODULES = {
    "transformers": ("transformers.modeling_utils", "accelerate", "torch.distributed.pipelining"),
    "deepspeed": ("transformers.modeling_utils", "deepspeed"),
}


def preload_engine_modules(engine: str, device: str, debug: bool) -> None:
    """Import the engine's libraries in the fork server, so that the ranks share one import.

    This starts no thread and does not initialize CUDA, so the process can still fork. `device` is "cpu" or "cuda".
    Unless `debug` is set, the process's standard output and standard error are discarded.
    """
    os.environ.update(
        DS_ACCELERATOR=device,
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # otherwise `torch.cuda.is_available()` initializes the CUDA driver
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),  # for ninja
    )
    if not debug:
        with open(os.devnull, "wb") as null_file:  # DeepSpeed, its compiler and gloo bypass Python's logging
            os.dup2(null_file.fileno(), _STDOUT_DESCRIPTOR)
            os.dup2(null_file.fileno(), _STDERR_DESCRIPTOR)
    for module_name in _ENGINE_MODULES[engine]:
        with suppress(Exception):  # the import fails again in the ranks, which report it to the driver
            importlib.import_module(module_name)


def init_replica_process_group(store_path: Path, local_rank: int, devices: Sequence[str]) -> None:
    """Make one replica's ranks the default process group. `devices` has the device of each of those ranks.

    The backend is NCCL if each rank has its own GPU, and otherwise gloo, since NCCL refuses ranks that share a GPU.
    The store is a file because a `TCPStore` listens on every network interface.
    """
    world_size = len(devices)
    use_nccl = world_size > 1 and "cpu" not in devices and len(set(devices)) == world_size
    store = dist.FileStore(str(store_path), world_size)
    store.set_timeout(COLLECTIVE_TIMEOUT)
    dist.init_process_group(
        "nccl" if use_nccl else "gloo",
        store=store,
        rank=local_rank,
        world_size=world_size,
        timeout=COLLECTIVE_TIMEOUT,
        device_id=torch.device(devices[local_rank]) if use_nccl else None,
    )
