"""A job recovers from a real CUDA out-of-memory error."""

import random

import pytest
import torch
import transformers as hf
from support.command import read_json, read_results, run_command, write_rows
from support.tiny_models import VOCAB_SIZE, generate_reference, get_output_sequences

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROW_COUNT = 1024
ALLOCATOR_LIMIT_BYTES = 2 << 30


def test_job_shrinks_batch_to_fit_allocator_limit(tmp_path):
    """The planner does not know PyTorch's per-process limit, and that limit takes no memory from other tests."""
    # The KV cache takes 32 KiB per token, so 5 GiB for all rows.
    config = hf.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=8,
        head_dim=128,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    rng = random.Random(0)
    prompts = [rng.choices(range(3, VOCAB_SIZE), k=150) for _ in range(ROW_COUNT)]
    write_rows(tmp_path / "in.jsonl", [{"input_ids": token_ids} for token_ids in prompts])
    memory_fraction = ALLOCATOR_LIMIT_BYTES / torch.cuda.get_device_properties(0).total_memory
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{memory_fraction:.4f}"}
    overrides = ["model.name=./model", "input.path=in.jsonl", "generation.max_new_tokens=4", "output.dir=out"]
    overrides += ["device=cuda", "dtype=float32", "world=1", f"batch.max_rows={ROW_COUNT}"]

    job = run_command(*overrides, cwd=tmp_path, env=environment)

    assert "ran out of memory" in job.stderr
    assert read_json(tmp_path / "out/plan.json")["rows_at_once"] <= ROW_COUNT // 2
    results = read_results(tmp_path / "out")
    assert len(results) == ROW_COUNT
    for index in range(0, ROW_COUNT, 128):
        expected = generate_reference(str(tmp_path / "model"), prompts[index], max_new_tokens=4)
        assert get_output_sequences(results[index]) == expected
