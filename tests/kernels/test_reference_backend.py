"""A job on the PyTorch reference kernels, the fallback for machines that cannot run the compiled ones."""

from support.command import read_results, run_command, write_rows
from support.tiny_models import generate_reference, make_prompts


def test_plain_kernels_match_transformers(checkpoint, tmp_path):
    model_directory = checkpoint("llama")
    prompts = make_prompts(4, max_length=40)
    input_path = write_rows(tmp_path / "input.jsonl", [{"input_ids": token_ids} for token_ids in prompts])
    output_directory = tmp_path / "output"
    cache_directory = tmp_path / "cache"
    run_command(
        f"model.name={model_directory}",
        f"input.path={input_path}",
        f"output.dir={output_directory}",
        "generation.max_new_tokens=8",
        "world=1",
        cwd=tmp_path,
        env={"ORCHESTRATOR_KERNELS": "plain", "XDG_CACHE_HOME": str(cache_directory)},
    )
    for token_ids, result in zip(prompts, read_results(output_directory), strict=True):
        assert [result["token_ids"]] == generate_reference(model_directory, token_ids, max_new_tokens=8)
    assert not list(cache_directory.rglob("*.nbc")), "a kernel was compiled"
