"""Kernel selection and the self-checks: on a GPU if there is one, else in Triton's interpreter."""

import time
from importlib import import_module

import pytest
import torch
import transformers
from support import kernel_cases as cases
from support import tiny_models
from support.in_process_job import resolve_model

from orchestrator.distributed.pipeline_runner import PipelineRunner
from orchestrator.distributed.torch_distributed import TorchDistributedGroup, create_process_group, init_process_group
from orchestrator.engine.engine import EngineCore
from orchestrator.engine.request import Request, SamplingParams
from orchestrator.engine.scheduler import Scheduler
from orchestrator.kernels.interface import FLOAT8, LinearShape
from orchestrator.kernels.selection import KernelSelector, KernelTrial, UnsupportedKernelError
from orchestrator.model.loader.weight_loader import WeightLoader
from orchestrator.plan import SchedulerConfig, Shard, TensorParallelRank

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
if not ON_GPU:
    import_module("orchestrator.kernels.cuda.interpreter")

from orchestrator.kernels.cuda import attention_candidates, linear  # noqa: E402
from orchestrator.kernels.cuda.backend import CudaKernels  # noqa: E402
from orchestrator.model.cuda_graph_runner import CudaGraphRunner  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_fastest_correct_candidate_is_selected_and_cached(tmp_path, caplog):
    x = torch.arange(8.0)

    def double_slowly(x):
        time.sleep(0.01)
        return 2 * x

    def raise_error(x):
        raise RuntimeError("invalid launch")

    def raise_unsupported(x):
        raise UnsupportedKernelError

    candidates = {
        "slow": double_slowly,
        "wrong": lambda x: 2 * x + (x == 3),
        "nan": lambda x: 2 * x * x / x,
        "crashing": raise_error,
        "unsupported": raise_unsupported,
        "fast": lambda x: x + x,
    }
    trials = [KernelTrial(lambda kernel: kernel(x), 2 * x, 1e-3, lambda kernel: kernel(x))] * 2
    for _ in range(2):  # a choice is not cached after an exception, whose cause may pass
        caplog.clear()
        selector = KernelSelector(torch.device("cpu"), tmp_path)
        assert selector.select_kernel("doubling", candidates, trials.pop) is candidates["fast"]
        assert [message.split()[2] for message in caplog.messages] == ["wrong", "nan", "crashing"]

    del candidates["crashing"]
    trials = [KernelTrial(lambda kernel: kernel(x), 2 * x, 1e-3, lambda kernel: kernel(x))]
    for _ in range(2):  # the second selector must read the cache, since no trial is left for it
        caplog.clear()
        selector = KernelSelector(torch.device("cpu"), tmp_path)
        assert selector.select_kernel("doubling", candidates, trials.pop) is candidates["fast"]
        assert [message.split()[2] for message in caplog.messages] == ["wrong", "nan"]


def test_wrong_gemm_candidate_is_never_used(tmp_path, caplog, monkeypatch):
    def list_candidates(layer, token_bucket, list_correct=linear.list_gemm_candidates):
        def ignore_last_feature(layer, weight, x, out, add, token_bias):
            out.copy_(x[:, :-1] @ weight[0, :, :-1].T + layer.bias + (out if add else 0))

        return {"truncated": ignore_last_feature, **list_correct(layer, token_bucket)}

    monkeypatch.setattr(linear, "list_gemm_candidates", list_candidates)
    kernels = CudaKernels(KernelSelector(DEVICE, tmp_path), torch.float32)
    cases.check_linear(kernels, LinearShape(20, 300, torch.float32), 3)
    (message,) = caplog.messages
    assert "the kernel truncated" in message and "failed its self-check" in message


@pytest.mark.parametrize("dtype", [torch.int8, FLOAT8])
def test_quantized_gemms_pass_their_self_checks(tmp_path, caplog, dtype):
    if ON_GPU and dtype == FLOAT8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("float8 needs sm_89")
    kernels = CudaKernels(KernelSelector(DEVICE, tmp_path), dtype)
    layer = kernels.create_linear(LinearShape(32, 512, dtype))
    layer.load_weight(0, torch.randn(32, 512), None)
    for input_dtype in {kernels.gemm_input_dtype, kernels.activation_dtype}:
        layer(torch.ones(2, 512, device=DEVICE).to(input_dtype), torch.zeros(2, 32, device=DEVICE), add=True)
    assert caplog.messages == []
    assert list(tmp_path.glob("*.json"))


def create_engine(directory, cache_directory, dtype="float32", tensor_group=None):
    """Return an engine in this process, with self-checks if there is a `cache_directory`, and its model runner."""
    model = resolve_model(directory)
    spec = model.spec
    config = SchedulerConfig(8, 8, 24, 0, 40, 64)
    shard = Shard((range(spec.num_layers),), True, True, TensorParallelRank())
    torch_dtype = getattr(torch, dtype)
    kernels = CudaKernels(KernelSelector(DEVICE, cache_directory), torch_dtype)
    runner = CudaGraphRunner(
        spec, shard, config, WeightLoader(model.checkpoint, kernels, dtype), torch_dtype, tensor_group
    )
    return EngineCore(Scheduler(config, 1, True), PipelineRunner(runner, None, []), kernels), runner


def check_greedy_tokens(engine, directory, prompts, new_tokens=5):
    params = SamplingParams(eos_token_id=(tiny_models.EOS_TOKEN_ID,))
    for request_id, prompt in enumerate(prompts):
        engine.add_request(Request(request_id, [], prompt, new_tokens, 0, params))
    outputs = []
    while not engine.is_idle:
        outputs += engine.step()[0]
    assert len(outputs) == len(prompts)
    for output in outputs:
        expected = tiny_models.generate_reference(directory, prompts[output.request_id], max_new_tokens=new_tokens)
        assert [output.completions[0].token_ids] == expected


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=1, initializer_range=0.3, eos_token_id=1, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return str(directory)


def test_all_kernels_pass_their_self_checks_and_mixed_steps_replay(model_directory, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("orchestrator.model.cuda_graph_runner._EAGER_USES_BEFORE_CAPTURE", 0)
    engine, runner = create_engine(model_directory, tmp_path)
    check_greedy_tokens(engine, model_directory, [[*range(3 + index, 26 + index)] for index in range(7)], new_tokens=2)
    assert caplog.messages == []
    assert all(runner.graphs.values())
    assert any(key.tile_counts[0].decode and key.tile_counts[0].prefill for key in runner.graphs)


def test_reference_replaces_attention_if_no_candidate_is_correct(model_directory, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(attention_candidates, "list_prefill_candidates", lambda _: {"empty": lambda call: None})
    engine, runner = create_engine(model_directory, tmp_path)
    check_greedy_tokens(engine, model_directory, [[5, 6, 7]])
    (message,) = caplog.messages
    assert "reference is used in its place" in message
    assert not any(runner.graphs.values())


def test_wrong_graph_is_never_replayed(model_directory, caplog, monkeypatch):
    monkeypatch.setattr(CudaGraphRunner, "_capture_graph", lambda runner, run_layers: lambda: None)
    engine, runner = create_engine(model_directory, None)
    check_greedy_tokens(engine, model_directory, [[5, 6, 7]], new_tokens=6)
    (message,) = caplog.messages
    assert "differs from the eager step" in message
    assert list(runner.graphs.values()) == [None]


@pytest.mark.skipif(not ON_GPU, reason="NCCL needs a GPU")
def test_nccl_all_reduce_runs_inside_graphs(model_directory, tmp_path, caplog):
    """NCCL allows one rank on a GPU, so this group has one member."""
    init_process_group(torch.distributed.FileStore(str(tmp_path / "store"), 1), 0, 1, "127.0.0.1")
    group = TorchDistributedGroup(create_process_group([0], "nccl", DEVICE), (24, 32), (8, 64), DEVICE)
    engine, runner = create_engine(model_directory, None, tensor_group=group)
    check_greedy_tokens(engine, model_directory, [[5, 6, 7], [8, 9]], new_tokens=8)
    assert runner.graphs and all(runner.graphs.values())
    assert caplog.messages == []
    for graph in runner._captured_graphs:  # NCCL waits for its graphs to be destroyed
        graph.reset()
    torch.distributed.destroy_process_group()
