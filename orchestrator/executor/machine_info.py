"""What a fork server tells the driver about its hardware."""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import torch

from orchestrator.executor.cluster.launcher_environment import RankInfo
from orchestrator.executor.messages import GpuInfo, MachineInfo, PrepareForkServer
from orchestrator.kernels.gpu_calibration import get_gpu_throughput
from orchestrator.utils import hardware


def get_machine_info(config: PrepareForkServer, rank_info: RankInfo | None) -> MachineInfo:
    core_throughput = None
    gpus = []
    if config.device == "cpu":
        from orchestrator.kernels.calibration import measure_core_throughput  # it imports numba, which is slow

        core_throughput = measure_core_throughput("bfloat16" if config.dtype == "float8" else config.dtype)
    else:  # in a child process, since CUDA does not survive a fork
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as probe:
            gpus = probe.submit(_probe_gpus, rank_info, config.dtype).result()
    cpu_affinity = sorted(os.sched_getaffinity(0))
    return MachineInfo(
        hardware.count_usable_cores(), cpu_affinity, hardware.get_free_host_bytes(), core_throughput, gpus
    )


def _probe_gpus(rank_info: RankInfo | None, dtype: str) -> list[GpuInfo]:
    gpu_count = torch.cuda.device_count()
    gpus = []
    for index in [rank_info.local_rank % gpu_count] if rank_info and gpu_count else range(gpu_count):
        device = torch.device("cuda", index)
        free_bytes, _ = torch.cuda.mem_get_info(device)
        throughput = None
        with suppress(torch.OutOfMemoryError):  # the planner then assumes nominal rates
            flops, memory_bandwidth = get_gpu_throughput(device, dtype)
            throughput = flops, memory_bandwidth
        gpus.append(GpuInfo(str(device), str(torch.cuda.get_device_properties(device).uuid), free_bytes, throughput))
    return gpus
