"""Composing, validating and saving a job's config."""

import pytest
from omegaconf import OmegaConf

from orchestrator.config.compose import compose_config, serialize_config, validate_config
from orchestrator.errors import JobError


def load_config(*overrides, config_dir=None):
    return validate_config(compose_config(overrides, config_dir))


def test_command_line_escapes_are_decoded_once_and_only_in_text():
    config = load_config(
        r"input.template='Q: {prompt}\nA:\t\\n \\\n \d'",
        r"input.prompts=['a\nb',{prompt:'c\td'}]",
        r"generation={stop_strings:['\n']}",
        r"output.dir='runs\new'",
    )
    assert config.input.template == "Q: {prompt}\nA:\t\\n \\\n \\d"
    assert config.input.prompts == ["a\nb", {"prompt": "c\td"}]
    assert config.generation.stop_strings == ["\n"]
    assert config.output.dir == "runs\\new"
    assert validate_config(OmegaConf.create(serialize_config(config))) == config


def test_yaml_text_follows_yaml_escapes(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/latex.yaml").write_text("# @package _global_\ninput:\n  template: '\\theta {prompt}'\n")
    config = load_config("+experiment=latex", r"generation.stop_strings='\t'", config_dir=tmp_path)
    assert config.input.template == "\\theta {prompt}"
    assert config.generation.stop_strings == "\t"


def test_chat_template_kwargs_need_no_append_prefix():
    config = load_config("input.chat_template_kwargs.enable_thinking=false", "+input.chat_template_kwargs.effort=low")
    assert config.input.chat_template_kwargs == {"enable_thinking": False, "effort": "low"}


def test_memory_sizes_accept_binary_and_decimal_units():
    assert load_config("planner.memory=[2GiB,1.5GB,4096]").planner.memory == [2 << 30, 1_500_000_000, 4096]
    with pytest.raises(JobError, match=r"planner.memory is 'large', but should be a size, such as 2GiB"):
        load_config("planner.memory=large")
