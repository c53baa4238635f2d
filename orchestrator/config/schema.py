"""Every config key, with its type and default. `docs/configuration.md` describes each."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from orchestrator.config.field_types import AutoLiteral, ByteCount, ConfigSection, NonEmptyString, PositiveInt
from orchestrator.config.generation import GenerationSection
from orchestrator.plan import MAX_WORLD

_RankCount = Annotated[int, Field(ge=1, le=MAX_WORLD)]
_ThreadCount = Annotated[int, Field(ge=1, le=MAX_WORLD)]
_ByteCountPerRank = Annotated[list[ByteCount], Field(min_length=1, max_length=MAX_WORLD)]


class ModelSection(ConfigSection):
    name: NonEmptyString = "google-t5/t5-small"
    revision: str | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    architecture: str | None = None
    trust_remote_code: bool = False
    checkpoint: NonEmptyString | None = None
    adapter: NonEmptyString | None = None
    family: str | None = None
    samples: list[Any] = Field(default_factory=list)


class PluginSection(ConfigSection):
    """Selects a class by `_target_`. Keys that the schema does not declare are passed to its constructor."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)


class StrategySection(PluginSection):
    target: str = Field("orchestrator.strategies.Auto", alias="_target_")
    tensor: _RankCount = 1


class PlannerSection(PluginSection):
    target: str = Field("orchestrator.planners.Balanced", alias="_target_")
    split_points: list[str] | None = None
    headroom: Annotated[float, Field(ge=0, le=10)] = 0.1
    memory: ByteCount | _ByteCountPerRank | AutoLiteral | None = None
    max_length: Annotated[int, Field(ge=2, le=1 << 24)] | AutoLiteral = "auto"
    offload: Literal["auto", "none"] = "auto"


class EngineSection(ConfigSection):
    name: Literal["auto", "native", "transformers", "deepspeed"] = "auto"
    no_split_module_classes: list[str] | None = None
    injection_policy: dict[str, list[str]] | None = None
    replace_with_kernel_inject: bool = False
    max_tokens: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_name_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class InputSection(ConfigSection):
    path: NonEmptyString | None = None
    prompts: list[Any] | None = None
    template: str | None = None  # None is "{prompt}", except for a row that has `messages` or `input_ids`
    chat: bool | None = None  # None is false, unless the checkpoint declares that it embeds chats
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    limit: PositiveInt | None = None
    truncate: Literal["auto", "none", "left", "right"] = "auto"
    reference: str | None = None

    def get_effective_truncate(self, model_declares_truncation: bool) -> str:
        """Return `truncate`, with `auto` replaced by `none` for a checkpoint that declares no truncation."""
        return "none" if self.truncate == "auto" and not model_declares_truncation else self.truncate


class BatchSection(ConfigSection):
    max_rows: PositiveInt | AutoLiteral = "auto"
    max_tokens: PositiveInt | AutoLiteral = "auto"
    speculate: bool = True


class QuantizeSection(ConfigSection):
    group_size: Annotated[int, Field(ge=32, le=1 << 20, multiple_of=32)] | None = None
    kv_cache: Literal["auto", "float8", "int8"] = "auto"


class ExportSection(ConfigSection):
    sharded: bool = False


class OutputSection(ConfigSection):
    dir: NonEmptyString | None = None
    overwrite: bool = False


class JobConfig(ConfigSection):
    model: ModelSection = Field(default_factory=ModelSection)
    strategy: StrategySection = Field(default_factory=StrategySection)  # type: ignore[arg-type]
    planner: PlannerSection = Field(default_factory=PlannerSection)  # type: ignore[arg-type]
    world: _RankCount | AutoLiteral = "auto"
    replicas: _RankCount | AutoLiteral = "auto"
    threads: _ThreadCount | AutoLiteral = "auto"
    engine: EngineSection = Field(default_factory=EngineSection)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16", "float8", "int8"] = "auto"
    quantize: QuantizeSection = Field(default_factory=QuantizeSection)
    task: Literal["auto", "generate", "score", "classify", "embed", "fill_mask", "forward"] = "auto"
    mode: Literal["run", "plan", "verify", "export"] = "run"
    export: ExportSection = Field(default_factory=ExportSection)
    timeout: Annotated[float, Field(gt=0, le=1e6)] = 600
    debug: bool = False
    seed: int = 0
    input: InputSection = Field(default_factory=InputSection)
    metric: str | None = None
    generation: GenerationSection = Field(default_factory=GenerationSection)
    batch: BatchSection = Field(default_factory=BatchSection)
    output: OutputSection = Field(default_factory=OutputSection)


def auto_to_none(value: int | AutoLiteral) -> int | None:
    return None if value == "auto" else value
