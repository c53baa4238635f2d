"""The tensor-parallel groups that GPUs use, run on CPU with gloo instead of NCCL."""

import multiprocessing

import pytest
import torch

from orchestrator.distributed.shared_memory import WaitTimer
from orchestrator.distributed.tensor_groups import HostStagedTensorGroup, ShmTensorGroup
from orchestrator.distributed.torch_distributed import TorchDistributedGroup, create_process_group, init_process_group

PARTIAL_SUM_SHAPE = (5, 4)  # [max_tokens, hidden]
LOGITS_SHAPE = (3, 7)  # [max_sequences, vocabulary]
VOCAB_RANGES = [range(0, 3), range(3, 7)]


def create_group(transport, rank, descriptors, store_path):
    buffer_args = (PARTIAL_SUM_SHAPE, LOGITS_SHAPE, torch.device("cpu"))
    if transport == "shared_memory":
        host_group = ShmTensorGroup(descriptors, rank, (2, 2, *PARTIAL_SUM_SHAPE), LOGITS_SHAPE, WaitTimer(0))
        return HostStagedTensorGroup(host_group, *buffer_args)
    init_process_group(torch.distributed.FileStore(store_path, 2), rank, 2, "127.0.0.1")
    return TorchDistributedGroup(create_process_group([0, 1], "gloo"), *buffer_args)


def check_collectives(transport, rank, descriptors, store_path):
    torch.set_num_threads(1)
    group = create_group(transport, rank, descriptors, store_path)
    vocab_range = VOCAB_RANGES[rank]
    for step, token_count in enumerate([3, 1, 2, 2], start=1):
        hidden_states = torch.ones(token_count, 4)
        group.get_all_reduce_buffer(token_count).fill_(step * 10**rank)
        group.all_reduce_into(hidden_states)
        assert hidden_states.tolist() == [[1 + 11 * step] * 4] * token_count

        logits = group.get_logits_buffer(token_count)
        logits[:, vocab_range.start : vocab_range.stop] = step * torch.tensor(vocab_range)
        group.gather_logits(vocab_range)
        if rank == 0:
            assert logits.tolist() == [[step * token_id for token_id in range(7)]] * token_count

        gathered = group.all_gather(torch.full((token_count, 2), float(step + rank)))
        assert gathered.tolist() == [[[step + member] * 2] * token_count for member in range(2)]
    assert not group.is_capturable


@pytest.mark.parametrize("transport", ["shared_memory", "gloo"])
def test_device_groups_all_reduce_and_gather_logits(tmp_path, transport):
    descriptors = ShmTensorGroup.create_files(2)
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=check_collectives, args=(transport, rank, descriptors, str(tmp_path / "store")))
        for rank in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(20)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
