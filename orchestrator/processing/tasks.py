"""Resolves a job's task, and the model head that it uses, from the checkpoint's JSON files."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from orchestrator.config.schema import JobConfig
from orchestrator.errors import JobError
from orchestrator.model.loader.repository import MODULES_FILE, ModelFiles
from orchestrator.processing.sentence_transformers_files import SentenceTransformersFiles

# A head task is the task that a head was trained for. The suffix of the transformers class name determines it.
_CLASS_SUFFIXES = {
    "generate": ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForSeq2SeqLM"),
    "classify": ("ForSequenceClassification",),
    "fill_mask": ("ForMaskedLM", "BertForPreTraining"),
    "forward": ("ForTokenClassification",),
    "embed": ("Model",),
}
# Generative classes whose names have none of those suffixes.
_OTHER_GENERATIVE_CLASSES = (
    "BertGenerationDecoder",
    "EncoderDecoderModel",
    "GPT2DoubleHeadsModel",
    "MarianMTModel",
    "OpenAIGPTDoubleHeadsModel",
    "ReformerModelWithLMHead",
)
# These are masked LMs unless config.json sets `causal`.
_MASKED_OR_CAUSAL_CLASSES = ("FlaubertWithLMHeadModel", "XLMWithLMHeadModel")
_CUSTOM_HEAD_PATTERN = re.compile(r"For[A-Z]\w*Model$")  # such as Qwen2ForRewardModel, which is not a bare model
# Every head also supports "forward" and "embed".
_HEAD_SPECIFIC_TASKS = {"generate": ["generate", "score"], "classify": ["classify"], "fill_mask": ["fill_mask"]}
_AUTO_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "classify": "AutoModelForSequenceClassification",
    "fill_mask": "AutoModelForMaskedLM",
    "forward": "AutoModelForTokenClassification",
    "embed": "AutoModel",
}
# sentence-transformers pools the decoder's hidden states for these encoder-decoders. The first group's decoder input
# is the input shifted right behind `decoder_start_token_id`; the second group's starts with the input's last token.
_DECODER_POOLED_MODEL_TYPES = ("bart", "bigbird_pegasus", "led", "mvp")
_LANGUAGE_TOKEN_MODEL_TYPES = ("mbart", "plbart")


class ResolvedTask(NamedTuple):
    name: str
    head_task: str
    architecture: str | None  # the class that the user or the checkpoint names, if its head is the one in use
    is_encoder_only: bool = False  # an encoder-decoder runs only its encoder

    @property
    def head_kind(self) -> str:
        """The value of `Head.kind`."""
        return {"classify": "labels", "embed": "none"}.get(self.head_task, "vocabulary")

    @property
    def pooler_task(self) -> str:
        """The task of the engine's pooler. A cross-encoder without a head computes its scores from an embedding."""
        return "embed" if self.name == "classify" and self.head_task == "embed" else self.name

    def get_auto_class_name(self, is_encoder_decoder: bool) -> str:
        if is_encoder_decoder and self.head_task == "generate":
            return "AutoModelForSeq2SeqLM"
        return _AUTO_CLASSES[self.head_task]


def infer_head_task(architecture: str | None) -> str | None:
    """Return the head task of the transformers class `architecture`, or None if its head is unsupported."""
    if architecture is None or _CUSTOM_HEAD_PATTERN.search(architecture):
        return None
    if architecture in _OTHER_GENERATIVE_CLASSES:
        return "generate"
    for head_task, suffixes in _CLASS_SUFFIXES.items():
        if architecture.endswith(suffixes):
            return head_task
    return None


def get_stored_architecture(config_json: dict[str, Any]) -> str | None:
    return next(iter(config_json.get("architectures") or ()), None)


def may_use_sentence_transformers_modules(config: JobConfig, files: ModelFiles) -> bool:
    """Return whether the job depends on the checkpoint's sentence-transformers files, if it has any."""
    if config.task != "auto":
        return config.task in ("embed", "classify")
    head_task = infer_head_task(config.model.architecture or get_stored_architecture(files.config))
    if config.model.architecture:
        return head_task in ("embed", "classify")
    # A hub cache that `AutoModelForCausalLM` filled has no record of modules.json, and must work offline.
    is_generative = head_task == "generate" and files.is_present("generation_config.json")
    return not is_generative or files.root.is_present(MODULES_FILE)


def resolve_task(
    config: JobConfig, config_json: dict[str, Any], module_files: SentenceTransformersFiles | None
) -> ResolvedTask:
    """Resolve `config.task` against config.json and the checkpoint's sentence-transformers files."""
    explicit_architecture = config.model.architecture
    architecture = explicit_architecture or get_stored_architecture(config_json)
    stored_head_task = infer_head_task(architecture)
    if architecture in _MASKED_OR_CAUSAL_CLASSES and not config_json.get("causal"):
        stored_head_task = "generate" if config.task in ("generate", "score") else "fill_mask"
    task_name: str = config.task
    if task_name == "auto" and module_files and not explicit_architecture:
        task_name = module_files.task_name
    elif task_name == "auto":
        task_name = stored_head_task or ("forward" if architecture else "generate")

    if module_files and task_name == module_files.task_name:
        head_task = module_files.head_task
    elif task_name == "forward":
        head_task = stored_head_task or "generate"
    else:
        head_task = "generate" if task_name == "score" else task_name

    if head_task != stored_head_task:
        # A bare model may still store the head's weights; loading reports them if they are missing.
        may_add_head = not explicit_architecture and (stored_head_task == "embed" or config.model.init == "random")
        if architecture and head_task != "embed" and not may_add_head:
            raise _make_head_mismatch_error(architecture, stored_head_task, task_name)
        architecture = None
    task = ResolvedTask(task_name, head_task, architecture)
    return task._replace(is_encoder_only=_is_encoder_only(task, config_json.get("model_type"), module_files))


def _is_encoder_only(
    task: ResolvedTask, model_type: str | None, module_files: SentenceTransformersFiles | None
) -> bool:
    if task.pooler_task != "embed":
        return (task.architecture or "").endswith("EncoderModel")
    if module_files and model_type in _LANGUAGE_TOKEN_MODEL_TYPES:
        raise JobError(
            f"sentence-transformers pools the decoder of model_type={model_type!r}, which is not supported; "
            "use another checkpoint"
        )
    return model_type not in _DECODER_POOLED_MODEL_TYPES


def _make_head_mismatch_error(architecture: str, head_task: str | None, task_name: str) -> JobError:
    if head_task is None:
        supported_suffixes = ", ".join(suffix for suffixes in _CLASS_SUFFIXES.values() for suffix in suffixes)
        return JobError(
            f"the head of the architecture {architecture} is not supported; use task=embed, "
            f"or set model.architecture to a class whose name ends in one of: {supported_suffixes}"
        )
    supported_tasks = ", ".join([*_HEAD_SPECIFIC_TASKS.get(head_task, []), "forward"])
    return JobError(
        f"the architecture {architecture} does not support task={task_name}; it supports {supported_tasks} and embed. "
        "Choose such a task, a checkpoint trained for this one, or another model.architecture"
    )
