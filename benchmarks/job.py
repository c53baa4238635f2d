"""An engine's input and output. Every baseline's environment imports this, so it uses only the standard library."""

import json
from dataclasses import dataclass, field
from typing import Any, TypedDict


@dataclass(frozen=True)
class BenchmarkJob:
    """The engine-independent description of one run."""

    model: str
    prompts: list[str]
    use_chat_template: bool
    generation: dict[str, Any]  # keys of transformers' GenerationConfig
    max_rows: int | None  # limit on concurrent requests, if the workload sets one
    dtype: str
    task: str

    @property
    def is_generation(self) -> bool:
        return self.task == "generate"

    def build_overrides(self) -> list[str]:
        """Return orchestrator's Hydra overrides for every field except `prompts`."""
        settings = {
            "model.name": self.model,
            "task": self.task,
            "input.chat": json.dumps(self.use_chat_template),
            **{f"generation.{name}": json.dumps(value) for name, value in self.generation.items()},
            "batch.max_rows": self.max_rows or "auto",
            "device": "cpu",
            "dtype": self.dtype,
        }
        return [f"{key}={value}" for key, value in settings.items()]

    def tokenize_prompts(self, tokenizer: Any) -> list[list[int]]:
        if not self.use_chat_template:
            return tokenizer(self.prompts)["input_ids"]
        conversations = [[{"role": "user", "content": prompt}] for prompt in self.prompts]
        return tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=True)["input_ids"]


class ComparableOutput(TypedDict):
    """The compared part of one row's result in a prefill-only task."""

    exact_values: list[Any]  # must be equal
    float_values: list[float]  # must be within the tolerance


@dataclass(frozen=True)
class RunResult:
    """The measurements and outputs of one engine on one job."""

    tokens_per_second: float  # generated tokens; prompt tokens for a prefill-only task
    prompt_tokens: int
    peak_bytes: int | None  # max over ranks of peak RSS minus idle RSS; None unless the process ran only this job
    token_ids: list[list[int]] = field(default_factory=list)  # generation only
    texts: list[str] = field(default_factory=list)  # generation only
    prefill_outputs: list[ComparableOutput] = field(default_factory=list)  # prefill-only tasks
    plan: dict[str, Any] = field(default_factory=dict)  # orchestrator's plan.json
