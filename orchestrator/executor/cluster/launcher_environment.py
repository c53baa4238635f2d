"""Detects torchrun, srun and submitit, and reads this process's rank from their environment variables."""

from __future__ import annotations

import os
import re
import signal
import socket
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from orchestrator.errors import JobError

LOOPBACK_ADDRESS = "127.0.0.1"
_DEFAULT_PORTS = range(20000, 30000)  # below Linux's ephemeral port range
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


class RankInfo(NamedTuple):
    """Identifies one of several processes that run a job together."""

    rank: int
    world_size: int
    local_rank: int  # selects the GPU, modulo the number of visible GPUs
    master_address: str  # rank 0's host
    master_port: int | None  # of the store on that host; None to use the store of the caller's process group
    launch_id: str = ""  # distinguishes this launch from earlier ones that used the same store
    prints_errors: bool = True  # false if another process on this node is known to print them


class _LauncherSettings(NamedTuple):
    rank_variable: str
    world_size_variable: str
    local_rank_variables: tuple[str, ...]  # in order of precedence
    master_address: str
    launch_id: str


def read_launcher_environment() -> RankInfo | None:
    """Return None for a process that runs alone, such as one that a batch script starts without srun."""
    launcher = _detect_launcher()
    if launcher is None:
        return None
    rank = _read_integer(launcher.rank_variable, default=0)
    world_size = _read_integer(launcher.world_size_variable, default=1)
    if world_size < 2:
        return None
    if rank >= world_size:
        raise JobError(f"{launcher.rank_variable}={rank} must be less than {launcher.world_size_variable}={world_size}")
    default_port = _DEFAULT_PORTS[zlib.crc32(launcher.launch_id.encode()) % len(_DEFAULT_PORTS)]
    local_rank = _read_local_rank(launcher.local_rank_variables)
    return RankInfo(
        rank=rank,
        world_size=world_size,
        local_rank=rank if local_rank is None else local_rank,  # PyTorch's default too
        master_address=launcher.master_address,
        master_port=_read_integer("MASTER_PORT", default_port),
        launch_id=launcher.launch_id,
        prints_errors=local_rank in (None, 0),
    )


def read_process_group_rank() -> RankInfo | None:
    """Return this process's rank in torch.distributed's default group, if the caller has initialized one."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    world_size = distributed.get_world_size()
    if world_size == 1:
        return None
    rank = distributed.get_rank()
    local_rank = _read_local_rank(_LOCAL_RANK_VARIABLES)
    master_address = os.environ.get("MASTER_ADDR", "")
    return RankInfo(rank, world_size, rank if local_rank is None else local_rank, master_address, master_port=None)


def get_node_id() -> str:
    """Return an id that is equal for processes that share /proc and that the launcher assigns to one node."""
    components = [socket.gethostname(), os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID", "")]
    with suppress(OSError):
        components.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        components += [os.readlink(f"/proc/self/ns/{namespace}") for namespace in ("pid", "net")]
    return " ".join(components)


def is_submitit_job() -> bool:
    return "SUBMITIT_EXECUTOR" in os.environ


def get_driver_only_signals() -> set[signal.Signals]:
    """Return the signals that workers must block.

    Slurm sends them to every process of a job. submitit then requeues the job, unless it has already failed.
    """
    return {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2} if is_submitit_job() else set()


def _detect_launcher() -> _LauncherSettings | None:
    environment = os.environ
    if "RANK" in environment and _read_integer("WORLD_SIZE", default=1) > 1:
        if not {"MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
            raise JobError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT; set all four, or none")
        launch_id = environment.get("TORCHELASTIC_RESTART_COUNT", "")
        return _LauncherSettings("RANK", "WORLD_SIZE", _LOCAL_RANK_VARIABLES, environment["MASTER_ADDR"], launch_id)
    if "TORCHELASTIC_RUN_ID" in environment:  # torchrun with one process, possibly inside a Slurm task
        return None
    if "SUBMITIT_LOCAL_GLOBALID" in environment:
        return _LauncherSettings(
            rank_variable="SUBMITIT_LOCAL_GLOBALID",
            world_size_variable="SUBMITIT_LOCAL_NTASKS",
            local_rank_variables=("SUBMITIT_LOCAL_LOCALID",),
            master_address=LOOPBACK_ADDRESS,
            launch_id=environment["SUBMITIT_LOCAL_JOB_ID"],
        )
    if "SLURM_STEP_NODELIST" in environment and not _is_slurm_shell_or_batch_script():
        master_address = LOOPBACK_ADDRESS
        if _read_integer("SLURM_STEP_NUM_NODES", default=1) > 1:
            master_address = environment.get("MASTER_ADDR") or _parse_first_host(environment["SLURM_STEP_NODELIST"])
        launch_id = f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
        return _LauncherSettings("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_LOCALID",), master_address, launch_id)
    return None


def _is_slurm_shell_or_batch_script() -> bool:
    """Return whether this process has a step's variables, although the step's other tasks do not run its command.

    That holds in the shell of `srun --pty` or salloc, and in a batch script submitted from such a shell. Both are
    task 0. sbatch and srun propagate SLURM_PTY_PORT to real steps too, so the task's process is inspected as well.
    """
    if _read_integer("SLURM_PROCID", default=0) != 0:
        return False
    task_pid = _read_integer("SLURM_TASK_PID", default=0)
    with suppress(psutil.Error):
        task = psutil.Process(task_pid or None)
        is_started_by_task = task_pid != os.getpid()
        if "SLURM_PTY_PORT" in os.environ and is_started_by_task and task.terminal() is not None:
            return True
        if any(Path(argument).name == "slurm_script" for argument in task.cmdline()[:3]):
            return True
        # A script that calls `exec` loses that name. Its parent's title is still "slurmstepd: [JOB_ID.batch]".
        parent = task.parent()
        return parent is not None and ".batch]" in " ".join(parent.cmdline()[:2])
    return False


def _parse_first_host(nodelist: str) -> str:
    """Return the first host of a Slurm node list: "gpu08" for "gpu[08-11,15],big1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _read_local_rank(variable_names: tuple[str, ...]) -> int | None:
    return next((_read_integer(name, default=0) for name in variable_names if name in os.environ), None)


def _read_integer(variable_name: str, default: int) -> int:
    value = os.environ.get(variable_name, str(default))
    if not value.isdecimal():
        raise JobError(f"the environment variable {variable_name}={value} must be a non-negative integer")
    return int(value)
