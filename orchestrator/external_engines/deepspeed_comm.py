"""Initializes DeepSpeed's communication on top of a replica's process group."""

from __future__ import annotations

import os
import sys

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.comm import custom_collective
from deepspeed.comm.torch import build_shm_op
from filelock import FileLock

from orchestrator.errors import JobError
from orchestrator.external_engines.deepspeed_shm import has_space_for_segments, unlink_segments
from orchestrator.external_engines.loading import summarize_error
from orchestrator.utils.cache_directory import get_cache_directory


def init_deepspeed_comm(job_name: str, replica_index: int, device: str, job_world_size: int) -> None:
    """Call on all ranks of the default process group. `job_name` is unique among the jobs on this machine."""
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    os.environ.update(
        # The process group exists, so the address and the port only name the shared-memory segments.
        MASTER_ADDR=job_name,
        MASTER_PORT=str(replica_index),
        RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_SIZE=str(world_size),
        LOCAL_RANK=str(torch.device(device).index or 0),  # DeepSpeed selects the GPU with this index
    )
    if device != "cpu":
        # All-reduce through the process group. For two ranks, DeepSpeed would compile its own kernel with nvcc.
        custom_collective._state["failed"] = True
    elif world_size > 1 and _all_reduce_and(has_space_for_segments(job_world_size)):
        _build_shm_extension()
    else:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # all-reduce through gloo
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
    if device == "cpu":
        dist.barrier()  # after which every rank has mapped every segment
        unlink_segments(f"{job_name}_{replica_index}_{rank}")


def _all_reduce_and(condition: bool) -> bool:
    flag = torch.tensor(int(condition))
    dist.all_reduce(flag, dist.ReduceOp.MIN)
    return bool(flag)


def _build_shm_extension() -> None:
    """Build or load the extension. PyTorch's own lock file outlives a killed build, and would block all later jobs."""
    build_name = f"deepspeed-{deepspeed.__version__}-{torch.__version__}-{sys.implementation.cache_tag}"
    build_directory = get_cache_directory() / build_name
    build_directory.mkdir(parents=True, exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(build_directory)
    with FileLock(build_directory / "build.lock"):
        for stale_lock in build_directory.glob("*/lock"):
            stale_lock.unlink()
        try:
            build_shm_op()
        except RuntimeError as error:
            raise JobError(
                f"DeepSpeed could not build its CPU extension ({summarize_error(error)}); "
                "install ninja and a C++ compiler"
            ) from error
