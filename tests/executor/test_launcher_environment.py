"""Launcher detection and device assignment, in the environments that Slurm and torchrun document."""

import os
import pty
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from orchestrator import JobError
from orchestrator.executor.cluster.launcher_environment import RankInfo, read_launcher_environment
from orchestrator.executor.messages import GpuInfo, MachineInfo, RendezvousInfo
from orchestrator.executor.topology import should_use_nccl

SLURM_JOB = {"SLURM_JOB_ID": 77, "SLURM_NTASKS": 8, "SLURM_PROCID": 5, "SLURM_LOCALID": 1}
SLURM_STEP = SLURM_JOB | {
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 8,
    "SLURM_STEP_NUM_NODES": 2,
    "SLURM_STEP_NODELIST": "gpu[08-09,12],big1",
}
TORCH_VARIABLES = {"RANK": 3, "WORLD_SIZE": 4, "MASTER_ADDR": "first", "MASTER_PORT": 29500}


@pytest.fixture
def read_rank_info(monkeypatch):
    def read_with_environment(variables, **extra_variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in (variables | extra_variables).items()})
            return read_launcher_environment()

    return read_with_environment


@contextmanager
def start_slurm_task(script_path, has_terminal=False):
    """Yield the pid of a process that stands for a task's top-level process."""
    script_path.write_text(
        "import os, sys\n"
        "if sys.argv[1]: os.open(sys.argv[1], os.O_RDWR)  # becomes the controlling terminal\n"
        "print(flush=True)\n"
        "sys.stdin.read()\n"
    )
    terminal_descriptors = pty.openpty()
    command = [sys.executable, script_path, os.ttyname(terminal_descriptors[1]) if has_terminal else ""]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        yield process.pid
    for descriptor in terminal_descriptors:
        os.close(descriptor)


def test_slurm_step_with_several_tasks_forms_a_cluster(read_rank_info):
    assert read_rank_info(SLURM_JOB) is None  # a batch script
    assert read_rank_info(SLURM_STEP, SLURM_STEP_NUM_TASKS=1) is None
    rank_info = read_rank_info(SLURM_STEP)
    assert rank_info == RankInfo(5, 8, 1, "gpu08", rank_info.master_port, "77.0", prints_errors=False)
    assert read_rank_info(SLURM_STEP, SLURM_STEP_ID=1).master_port != rank_info.master_port


def test_inherited_slurm_pty_port_does_not_split_a_step(read_rank_info, tmp_path):
    step = {"SLURM_STEP_NODELIST": "n1", "SLURM_STEP_NUM_TASKS": 2, "SLURM_PTY_PORT": 4000}
    assert read_rank_info(step, SLURM_PROCID=1)[:2] == (1, 2)
    assert read_rank_info(step, SLURM_PROCID=0, SLURM_TASK_PID=os.getpid())[:2] == (0, 2)
    with start_slurm_task(tmp_path / "wrapper.sh") as task_pid:
        assert read_rank_info(step, SLURM_PROCID=0, SLURM_TASK_PID=task_pid)[:2] == (0, 2)


@pytest.mark.parametrize(("script_name", "has_terminal"), [("bash", True), ("slurm_script", False)])
def test_slurm_shell_and_its_batch_scripts_run_alone(read_rank_info, tmp_path, script_name, has_terminal):
    with start_slurm_task(tmp_path / script_name, has_terminal) as task_pid:
        assert read_rank_info(SLURM_STEP, SLURM_PROCID=0, SLURM_PTY_PORT=4000, SLURM_TASK_PID=task_pid) is None


def test_torchrun_takes_precedence_over_its_slurm_step(read_rank_info):
    torchrun = SLURM_STEP | TORCH_VARIABLES | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": 0}
    assert read_rank_info(torchrun) == RankInfo(3, 4, 0, "first", 29500)
    assert read_rank_info(torchrun, RANK=0, WORLD_SIZE=1) is None


def test_ranks_without_local_rank_select_different_gpus(read_rank_info):
    assert read_rank_info(TORCH_VARIABLES | SLURM_STEP).local_rank == 1
    assert read_rank_info(TORCH_VARIABLES, OMPI_COMM_WORLD_LOCAL_RANK=2).local_rank == 2
    assert read_rank_info(TORCH_VARIABLES).local_rank == 3


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"RANK": 0, "WORLD_SIZE": 2}, "not MASTER_ADDR and MASTER_PORT"),
        (TORCH_VARIABLES | {"RANK": 4}, "RANK=4 must be less than WORLD_SIZE=4"),
        (TORCH_VARIABLES | {"LOCAL_RANK": "x"}, "LOCAL_RANK=x must be a non-negative integer"),
    ],
)
def test_invalid_launcher_variables_are_rejected(read_rank_info, variables, expected_message):
    with pytest.raises(JobError, match=expected_message):
        read_rank_info(variables)


@pytest.mark.parametrize(
    ("node_indices", "uuids", "device_files", "expects_nccl", "expects_warning"),
    [
        ([0, 0], "ab", [("nvidia0", "nvidia1")] * 2, True, False),
        ([0, 1], "ab", [("nvidia0",), ("nvidia1",)], True, False),
        ([0, 0], "ab", [("nvidia0",), ("nvidia1",)], False, True),
        ([0, 0], "aa", [("nvidia0",)] * 2, False, False),
    ],
    ids=["all_gpus_accessible", "separate_nodes", "device_cgroups", "shared_gpu"],
)
def test_nccl_requires_distinct_accessible_gpus(
    caplog, node_indices, uuids, device_files, expects_nccl, expects_warning
):
    machines = [
        MachineInfo(1, [0], 0, None, [GpuInfo("cuda:0", uuid, 0)], gpu_device_files=files)
        for uuid, files in zip(uuids, device_files, strict=True)
    ]
    rendezvous = RendezvousInfo(("127.0.0.1", 0), "", node_indices, [], machines)
    plan = SimpleNamespace(world=2, arrangement=SimpleNamespace(ranks=2))
    assert should_use_nccl(plan, rendezvous) == expects_nccl
    assert ("--gpu-bind=none" in caplog.text) == expects_warning
