"""The stored job identity covers every setting that changes results."""

from inspect import get_annotations

import pytest

from orchestrator.config.compose import compose_config, validate_config
from orchestrator.config.generation import ResolvedGenerationConfig
from orchestrator.config.schema import JobConfig
from orchestrator.engine.request import SamplingParams
from orchestrator.job.identity import CONFIG_KEYS, GENERATION_KEYS
from orchestrator.job.session import Session

# These select the rows or change only how they are computed. The input's content is stored as a digest.
KEYS_WITHOUT_EFFECT_ON_RESULTS = {"input.path", "input.prompts", "input.limit", "input.reference"}


def get_identity(model_directory, *overrides):
    with Session(
        validate_config(compose_config([f"model.name={model_directory}", "device=cpu", *overrides]))
    ) as session:
        return session.get_identity()


def test_every_generation_field_has_identity_key():
    field_names = {*get_annotations(SamplingParams), *get_annotations(ResolvedGenerationConfig)}
    assert {key.removeprefix("generation.") for key in GENERATION_KEYS} == field_names - {"sampling_params"}


@pytest.mark.parametrize("section", ["input", "quantize"])
def test_every_config_key_has_identity_key(section):
    config_keys = {f"{section}.{name}" for name in JobConfig().model_dump()[section]}
    assert config_keys - KEYS_WITHOUT_EFFECT_ON_RESULTS <= set(CONFIG_KEYS)


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("quantize.kv_cache=float8", "quantize.kv_cache"),
        ("+input.chat_template_kwargs.enable_thinking=false", "input.chat_template_kwargs"),
    ],
)
def test_later_setting_is_unset_at_its_default(checkpoint, override, key):
    default_identity = get_identity(checkpoint("llama"))
    identity = get_identity(checkpoint("llama"), override)
    assert default_identity[key] is None
    assert [name for name in identity if identity[name] != default_identity[name]] == [key]
