"""The transformers and DeepSpeed engines on real ranks, against transformers with one row at a time."""

import os
from pathlib import Path

import psutil
import pytest
from support import tiny_models
from support.external_models import (
    MIXED_GENERATION_SETTINGS,
    T5_INJECTION_POLICY,
    check_generated_tokens,
    check_logits,
    find_min_memory_override,
    open_model,
    save_model,
)

from orchestrator.errors import JobError

DEEPSPEED_OVERRIDES = "engine=deepspeed device=cpu strategy=tensor world=2"
GREEDY_AND_BEAM_SETTINGS = [{"max_new_tokens": 8}, {"max_new_tokens": 6, "num_beams": 3}] * 3
# Makes every file system look like Docker's default /dev/shm, in the processes that a job starts.
SMALL_SHM_SITECUSTOMIZE = """
import shutil, types
shutil.disk_usage = lambda path: types.SimpleNamespace(free=64 << 20)
"""


def count_ranks_with_deepspeed_segments():
    processes = psutil.Process().children(recursive=True)
    return sum("deepspeed_allreduce_buffer" in Path(f"/proc/{process.pid}/maps").read_text() for process in processes)


@pytest.mark.parametrize(("name", "world_size"), [("t5", 4), ("deberta", 2)])
def test_pipeline_pads_mixed_lengths_across_calls(checkpoint, tmp_path, name, world_size):
    directory = checkpoint(name) if name == "t5" else save_model(name, tmp_path)
    overrides = f"engine=transformers task=forward strategy=pipeline world={world_size} batch.max_rows=2"
    with open_model(directory, overrides) as model:
        check_logits(model, directory, tiny_models.make_prompts(11, max_length=30))
        check_logits(model, directory, [[7]])
        check_logits(model, directory, [[9] * 70, *tiny_models.make_prompts(2, seed=1)])  # needs a longer trace


def test_replicated_pipeline_with_manual_split_and_no_pad_token(tmp_path):
    directory = save_model("classifier_without_pad_token", tmp_path)
    layout = "strategy=pipeline world=4 replicas=2 planner=manual planner.split_points=[transformer.h.3]"
    prompts = [[5, 0], [5, tiny_models.VOCAB_SIZE - 1], *tiny_models.make_prompts(9, max_length=30)]
    with open_model(directory, f"engine=transformers task=forward {layout}") as model:
        assert model.plan["split_points"] == ["transformer.h.3"]
        check_logits(model, directory, prompts)


def test_disk_offload_matches_reference_and_detects_overwritten_weights(tmp_path):
    directory = save_model("large_mamba", tmp_path)
    overrides = "device=cpu world=1 planner.max_length=40 generation.max_new_tokens=4"
    with open_model(directory, f"{overrides} {find_min_memory_override(directory, overrides)}") as model:
        assert "disk" in model.plan["device_map"].values()
        check_generated_tokens(model, directory, [{"max_new_tokens": 4}] * 3)
        with open(tmp_path / "model.safetensors", "r+b") as weight_file:
            weight_file.seek(-1024, os.SEEK_END)
            weight_file.write(bytes(1024))
        with pytest.raises(JobError, match=r"model\.safetensors was modified"):
            model.run([{"input_ids": [5]}])


def test_replicas_generate_with_mixed_settings(tmp_path):
    directory = save_model("falcon", tmp_path)
    with open_model(directory, "strategy=sequential world=2 replicas=2 generation.max_new_tokens=16") as model:
        check_generated_tokens(model, directory, MIXED_GENERATION_SETTINGS * 3)


def test_deepspeed_autotp_matches_reference_and_cleans_up(checkpoint, capfd, tmp_path, monkeypatch):
    directory = checkpoint("llama")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    capfd.readouterr()
    with open_model(directory, f"{DEEPSPEED_OVERRIDES} engine.max_tokens=60") as model:
        assert capfd.readouterr() == ("", "")
        (scratch_directory,) = tmp_path.glob("orchestrator-*")
        assert not list(Path("/dev/shm").glob(f"*{scratch_directory.name}*"))
        if psutil.disk_usage("/dev/shm").total >= 1 << 30:
            assert count_ranks_with_deepspeed_segments() == 2
        check_generated_tokens(model, directory, GREEDY_AND_BEAM_SETTINGS)
        (result,) = model.run([{"input_ids": [5] * 40, "generation": {"max_new_tokens": 30}}])
        assert "engine.max_tokens" in result["error"]
    assert not scratch_directory.exists()


def test_deepspeed_injection_policy_runs_with_small_dev_shm(checkpoint, tmp_path, monkeypatch):
    directory = checkpoint("t5")
    (tmp_path / "sitecustomize.py").write_text(SMALL_SHM_SITECUSTOMIZE)
    monkeypatch.syspath_prepend(tmp_path)  # which the fork server inherits
    with open_model(directory, f"{DEEPSPEED_OVERRIDES} {T5_INJECTION_POLICY}") as model:
        assert count_ranks_with_deepspeed_segments() == 0
        check_generated_tokens(model, directory, GREEDY_AND_BEAM_SETTINGS)
