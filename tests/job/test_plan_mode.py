"""mode=plan prints true figures, and refuses what mode=run would."""

import pytest
import transformers as hf
from support.in_process_jobs import run_job_in_process

from orchestrator.errors import JobError

GPU_PLAN_OVERRIDES = ["mode=plan", "device=cuda", "planner.memory=80GiB"]


@pytest.mark.parametrize(
    ("model_type", "expected_count"), [("mixtral", "46,702,792,704"), ("mamba", "159,308,544"), ("gpt2", "124,439,808")]
)
def test_printed_parameter_count_matches_transformers(tmp_path, capsys, model_type, expected_count):
    hf.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "model")
    run_job_in_process(tmp_path / "out", f"model.name={tmp_path / 'model'}", "task=generate", *GPU_PLAN_OVERRIDES)
    assert f"\n{expected_count} parameters\n" in capsys.readouterr().out


def test_gpu_plan_refuses_threads(tmp_path, checkpoint):
    with pytest.raises(JobError, match="threads is for ranks on a CPU"):
        run_job_in_process(tmp_path, f"model.name={checkpoint('gpt2')}", "threads=2", *GPU_PLAN_OVERRIDES)


def test_plan_shows_quantized_kv_cache(tmp_path, checkpoint, capsys):
    run_job_in_process(tmp_path, f"model.name={checkpoint('gpt2')}", "quantize.kv_cache=float8", *GPU_PLAN_OVERRIDES)
    assert ", float8 KV cache, " in capsys.readouterr().out
