"""`mode=export`, unsharded and sharded."""

import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from support import command, tiny_models
from support.saved_checkpoints import (
    HEAD_DIM,
    NUM_HEADS,
    assert_generation_matches,
    assert_tensors_match,
    assert_transformers_loads,
    build_job_config,
    build_model,
    open_reader,
    run_export,
    save_model,
    update_json,
    write_json,
)

from orchestrator.errors import JobError
from orchestrator.job.session import Session
from orchestrator.kernels.quantize import dequantize_matrix, quantize_matrix, select_outlier_columns
from orchestrator.model.formats.export_writer import serialize_unsharded
from orchestrator.model.loader.tensor_reader import TensorReader

TENSOR_PARALLEL = {"_target_": "orchestrator.strategies.TensorParallel"}
PIPELINE_PARALLEL = {"_target_": "orchestrator.strategies.PipelineParallel"}


def test_command_exports_random_weights_and_tokenizer(tmp_path):
    source_directory = tmp_path / "source"
    output_directory = tmp_path / "output"
    command.save_with_tokenizer("gpt2", source_directory)
    (source_directory / "model.safetensors").unlink()
    overrides = ["mode=export", "model.name=source", "model.init=random", "seed=3", "output.dir=output"]
    command.run_command(*overrides, cwd=tmp_path)
    exported_model = hf.AutoModelForCausalLM.from_pretrained(output_directory)
    with Session(build_job_config(source_directory, model__init="random", seed=3)) as session:
        assert_tensors_match(TensorReader(session.model.checkpoint), exported_model)
    assert hf.AutoTokenizer.from_pretrained(output_directory)("abc").input_ids == command.encode_text("abc")
    expected_generation_config = (source_directory / "generation_config.json").read_bytes()
    assert (output_directory / "generation_config.json").read_bytes() == expected_generation_config


@pytest.mark.parametrize("model_name", ["t5", "flan", "bart", "llama"])
def test_unsharded_export_converts_dtype(tmp_path, checkpoint, model_name):
    run_export(checkpoint(model_name), tmp_path, dtype="bfloat16")
    model_class = type(tiny_models.load_reference_model(checkpoint(model_name)))
    assert model_class.from_pretrained(tmp_path).dtype == torch.bfloat16
    rounded_model = model_class.from_pretrained(checkpoint(model_name))
    for tensor in rounded_model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    assert_transformers_loads(tmp_path, rounded_model)


def test_large_model_is_split_into_indexed_files(tmp_path):
    model = build_model("gpt2", vocab_size=50_000)  # the embedding spans several chunks
    tensors = open_reader(save_model(model, tmp_path / "source")).tensors
    files = serialize_unsharded(tensors, "float32", max_file_bytes=200_000)
    assert len(files) > 3
    for filename, buffers in files.items():
        (tmp_path / filename).write_bytes(b"".join(buffers))
    model.config.save_pretrained(tmp_path)
    assert_transformers_loads(tmp_path, model)


@pytest.mark.parametrize(
    ("model_type", "settings", "expected_file_count"),
    [
        ("llama", {"strategy": TENSOR_PARALLEL, "world": 3}, 3),
        ("gpt2", {"strategy": PIPELINE_PARALLEL | {"tensor": 2}, "world": 4}, 4),
        ("bloom", {"strategy": TENSOR_PARALLEL, "world": 4, "replicas": 2}, 2),
    ],
)
def test_sharded_export_loads_at_another_world_size(tmp_path, model_type, settings, expected_file_count):
    model = build_model(model_type)
    source_directory = save_model(model, tmp_path / "source")
    export_directory = run_export(source_directory, tmp_path / "sharded", export__sharded=True, **settings)
    paths = sorted(export_directory.glob("*.safetensors"))
    assert len(paths) == expected_file_count

    duplicated_element_count = 0
    if model_type == "llama":  # the middle rank loads both KV heads, for keys and values, in every layer
        duplicated_element_count = model.config.num_hidden_layers * 2 * 2 * HEAD_DIM * (NUM_HEADS * HEAD_DIM)
    element_counts = [sum(tensor.numel() for tensor in load_file(path).values()) for path in paths]
    assert sum(element_counts) == model.num_parameters() + duplicated_element_count
    assert max(element_counts) < 0.6 * sum(element_counts)

    assert_tensors_match(open_reader(export_directory), model)
    assert_transformers_loads(run_export(export_directory, tmp_path / "unsharded"), model)
    if model_type == "llama":
        assert_generation_matches(model, export_directory, "strategy=tensor", "world=2")


@pytest.mark.parametrize(
    ("model_type", "group_size", "weight_name", "embedding_name"),
    [
        ("gpt2", None, "transformer.h.0.attn.c_proj.weight", "transformer.wte.weight"),
        ("llama", 96, "model.layers.0.self_attn.o_proj.weight", "model.embed_tokens.weight"),
    ],
)
def test_int8_sharded_export_round_trips(tmp_path, model_type, group_size, weight_name, embedding_name):
    model = build_model(model_type, hidden_size=384, num_hidden_layers=1)
    settings = {"export__sharded": True, "strategy": TENSOR_PARALLEL, "world": 2, "quantize__group_size": group_size}
    export_directory = run_export(save_model(model, tmp_path / "source"), tmp_path / "int8", dtype="int8", **settings)
    float32_bytes = 4 * model.num_parameters()
    paths = list(export_directory.glob("*.safetensors"))
    outlier_weights = [tensor for path in paths for key, tensor in load_file(path).items() if "outlier" in key]
    assert {tensor.shape[1] for tensor in outlier_weights} == {16}  # a large share of such narrow matrices
    outlier_bytes = sum(tensor.nbytes for tensor in outlier_weights)
    assert sum(path.stat().st_size for path in paths) - outlier_bytes < 0.4 * float32_bytes
    reader = open_reader(export_directory)
    assert_tensors_match(reader, model, atol=0.02)
    assert torch.equal(reader.read_tensor(embedding_name), model.get_input_embeddings().weight)

    def get_second_rank_shard(weight):
        return (weight.T if model_type == "gpt2" else weight)[:, 192:]

    original_shard = get_second_rank_shard(model.state_dict()[weight_name])
    exported_shard = get_second_rank_shard(reader.read_tensor(weight_name))
    qweight, scales = quantize_matrix(original_shard, group_size)
    outlier_columns = list(select_outlier_columns([original_shard]))
    assert outlier_columns
    expected_shard = dequantize_matrix(qweight, scales, group_size)
    expected_shard[:, outlier_columns] = original_shard[:, outlier_columns]
    assert torch.equal(exported_shard, expected_shard)
    requantized_qweight, _ = quantize_matrix(exported_shard, group_size)
    assert torch.equal(requantized_qweight, qweight)


def test_invalid_sharded_export_is_rejected(tmp_path, checkpoint):
    run_export(checkpoint("gpt2"), tmp_path, export__sharded=True, strategy=TENSOR_PARALLEL, world=2)
    first_path, second_path = sorted(tmp_path.glob("*.safetensors"))
    with (
        pytest.raises(JobError, match="does not read a sharded export"),
        Session(build_job_config(tmp_path, engine="transformers")) as session,
    ):
        session.model.build_load_config("transformers")
    shutil.copy(first_path, second_path)
    with pytest.raises(JobError, match=f"{second_path.name} does not contain"):
        open_reader(tmp_path)
    second_path.unlink()
    with pytest.raises(JobError, match=f"lacks {second_path.name}"):
        open_reader(tmp_path)
    update_json(tmp_path / "orchestrator_shards.json", {"format": 2})
    with pytest.raises(JobError, match="is in format 2"):
        open_reader(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "int8"}, "add export.sharded=true"),
        ({"dtype": "float8"}, "mode=export does not support dtype=float8"),
        ({"dtype": "float8", "export__sharded": True}, "mode=export does not support dtype=float8"),
        ({"quantize__kv_cache": "int8"}, "quantize.kv_cache=int8 does not apply to mode=export"),
    ],
)
def test_unsupported_precision_is_rejected(tmp_path, checkpoint, settings, message):
    with pytest.raises(JobError, match=message):
        run_export(checkpoint("gpt2"), tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_export_overwrites_only_managed_files(tmp_path, checkpoint):
    for filename in ("config.json", "pytorch_model.bin"):
        (tmp_path / filename).write_text("user content")
        with pytest.raises(JobError, match=f"{filename} was not written by orchestrator"):
            run_export(checkpoint("gpt2"), tmp_path, output__overwrite=True)
        assert [path.name for path in tmp_path.iterdir()] == [filename]
        (tmp_path / filename).unlink()
    (tmp_path / "notes.txt").write_text("user content")
    expected_snapshot = command.snapshot_directory(run_export(checkpoint("gpt2"), tmp_path))
    run_export(checkpoint("gpt2"), tmp_path)
    with pytest.raises(JobError, match="a different export"):
        run_export(checkpoint("llama"), tmp_path)
    with pytest.raises(JobError, match="contains the files that would be exported"):
        run_export(tmp_path, tmp_path, dtype="float16", output__overwrite=True)
    assert command.snapshot_directory(tmp_path) == expected_snapshot
    run_export(checkpoint("llama"), tmp_path, output__overwrite=True)
    assert_transformers_loads(tmp_path, tiny_models.load_reference_model(checkpoint("llama")))
    assert (tmp_path / "notes.txt").read_text() == "user content"


def test_failed_export_leaves_no_model_files(tmp_path):
    model = build_model("gpt2")
    model.transformer.h[2].mlp.c_fc.weight[0, 0] = 1e6
    source_directory = save_model(model, tmp_path / "source")
    output_directory = tmp_path / "output"
    with pytest.raises(JobError, match=r"h.2.mlp.c_fc.weight has values too large for float16"):
        run_export(source_directory, output_directory, dtype="float16")
    assert [path.name for path in output_directory.iterdir()] == ["orchestrator.lock"]
    assert_transformers_loads(run_export(source_directory, output_directory), model)


@pytest.mark.parametrize("transformer_path", ["", "0_Transformer"])
def test_export_keeps_pooling_config(tmp_path, transformer_path):
    source_directory = tmp_path / "source"
    output_directory = tmp_path / "output"
    tiny_models.save_model("bert", source_directory / transformer_path, auto_class=hf.AutoModel)
    modules = [
        {"type": "sentence_transformers.models.Transformer", "path": transformer_path},
        {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
    ]
    write_json(source_directory / "modules.json", modules)
    write_json(source_directory / "1_Pooling/config.json", {"pooling_mode_cls_token": True})
    for settings in ({}, {"dtype": "float16", "output__overwrite": True}):
        run_export(source_directory, output_directory, **settings)
        with Session(build_job_config(output_directory)) as session:
            assert session.model.pooling_config.pooling.modes == ("cls",)
    _, loading_info = hf.AutoModel.from_pretrained(output_directory, output_loading_info=True)
    assert not loading_info["missing_keys"]
