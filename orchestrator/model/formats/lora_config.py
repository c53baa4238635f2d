"""peft's adapter_config.json. Each key is implemented, has no effect on inference, or is rejected."""

from __future__ import annotations

import re
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from orchestrator.errors import JobError

MERGE_HINT = "merge it with peft's merge_and_unload, and run the saved model"

# Keys that are accepted with any value and never read.
IGNORED_KEYS = frozenset(
    {
        # The saved tensors reflect it.
        "bias",
        # Training only.
        "inference_mode",
        "lora_dropout",
        "runtime_config",
        # Read only with a value of init_lora_weights, use_qalora or megatron_config, which are checked instead.
        "astra_config",
        "corda_config",
        "eva_config",
        "loftq_config",
        "lora_ga_config",
        "megatron_core",
        "qalora_group_size",
        # Provenance. model.name and task select the base model and its head.
        "auto_mapping",
        "peft_version",
        "revision",
        "task_type",
    }
)
# peft replaces an empty dictionary with the default settings of these variants, which enables them.
_VARIANT_CONFIG_KEYS = ("arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config")
# The other initializations, such as PiSSA, also modify the base model's weights.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "eva", "gaussian", "mica", "nora", "orthogonal"),
}


class LoraAdapterConfig(BaseModel):
    """The implemented keys of peft's `LoraConfig`, with its names and defaults."""

    peft_type: str
    init_lora_weights: bool | str = True
    base_model_name_or_path: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool | None = False
    fan_in_fan_out: bool | None = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool | None = False
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None

    def get_lora_rank(self, module: str) -> int:
        return _get_override(self.rank_pattern, module, self.r)

    def compute_scaling(self, module: str) -> float:
        lora_rank = self.get_lora_rank(module)
        alpha = _get_override(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (lora_rank**0.5 if self.use_rslora else lora_rank)

    def is_module_to_save(self, tensor_name: str) -> bool:
        return any(f".{module}." in f".{tensor_name}" for module in self.modules_to_save or ())

    def find_excluding_key(self, module: str) -> str | None:
        """Return the key that makes peft create no LoRA layer for `module`, or None if it creates one."""
        if self.exclude_modules and _matches_selector(self.exclude_modules, module):
            return "exclude_modules"
        # Without target_modules, peft uses a per-architecture default, which the saved tensors reflect.
        if self.target_modules is None or self.target_modules == re.compile("all-linear"):
            return None
        if not _matches_selector(self.target_modules, module):
            return "target_modules"
        is_suffix_match = isinstance(self.target_modules, list) and module not in self.target_modules
        if is_suffix_match and not self._is_in_transformed_layer(module):
            return "layers_to_transform"
        return None

    def _is_in_transformed_layer(self, module: str) -> bool:
        if self.layers_to_transform is None or self.layers_to_transform == []:
            return True
        if self.layers_pattern:
            patterns = [rf"(?:^|.*?\.){name}\.(?P<layer_index>\d+)\." for name in _to_list(self.layers_pattern)]
        else:
            patterns = [r".*?\.[^.]*\.(?P<layer_index>\d+)\."]
        for pattern in patterns:
            match = re.match(pattern, module)
            if match:
                return int(match["layer_index"]) in _to_list(self.layers_to_transform)
        return False


def parse_lora_config(adapter_name: str, content: dict[str, Any]) -> LoraAdapterConfig:
    """Validate `content`, the adapter_config.json of `model.adapter=adapter_name`."""
    required_keys = {"peft_type": None}  # checked even if `content` omits them
    for key, value in (required_keys | content).items():
        if not _is_supported_setting(key, value):
            raise JobError(f"model.adapter: {adapter_name} sets {key}={value}, which is not supported; {MERGE_HINT}")
    try:
        return LoraAdapterConfig.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise JobError(
            f"model.adapter: {first_error['loc'][0]} in the adapter_config.json of {adapter_name} is invalid "
            f"({first_error['msg']}); save the adapter again"
        ) from None


def _is_supported_setting(key: str, value: Any) -> bool:
    if key in _SUPPORTED_VALUES:
        return value in _SUPPORTED_VALUES[key]
    if key in _VARIANT_CONFIG_KEYS:
        return value is None or value is False
    return key in LoraAdapterConfig.model_fields or key in IGNORED_KEYS or not value


def _get_override[Value](overrides: dict[re.Pattern[str], Value] | None, module: str, default: Value) -> Value:
    """Return the value of the first pattern that matches a suffix of `module`, as peft does."""
    for pattern, value in (overrides or {}).items():
        if re.fullmatch(rf"(.*\.)?(?:{pattern.pattern})", module):
            return value
    return default


def _matches_selector(selector: list[str] | re.Pattern[str], module: str) -> bool:
    """`selector` is a list of name suffixes, or a regular expression for the full name."""
    if isinstance(selector, list):
        return any(f".{module}".endswith(f".{suffix}") for suffix in selector)
    return selector.fullmatch(module) is not None


def _to_list[Item](value: list[Item] | Item) -> list[Item]:
    return value if isinstance(value, list) else [value]
