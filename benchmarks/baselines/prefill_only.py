"""transformers on the prefill-only tasks, over right-padded batches sorted by length."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import transformers.modeling_utils  # noqa: F401  # imported early so that it counts as idle memory, not peak memory
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from benchmarks.baselines import PrefillFunction, ResultRecords, batch_by_length
from benchmarks.job import BenchmarkJob

PREDICTIONS_PER_MASK = 5

ModelInputs = dict[str, torch.Tensor]  # each is [batch, tokens]


def classify_batch(model: Any, tokenizer: Any, inputs: ModelInputs) -> ResultRecords:
    scores = model(**inputs).logits.float().softmax(-1)  # [batch, labels]
    labels = model.config.id2label
    return [
        {"label": labels[top_label_id], "scores": {labels[index]: score for index, score in enumerate(row_scores)}}
        for top_label_id, row_scores in zip(scores.argmax(-1).tolist(), scores.tolist(), strict=True)
    ]


def embed_batch(model: Any, tokenizer: Any, inputs: ModelInputs) -> ResultRecords:
    hidden_states = model(**inputs).last_hidden_state.float()  # [batch, tokens, hidden]
    sums = (hidden_states * inputs["attention_mask"][..., None]).sum(1)
    embeddings = torch.nn.functional.normalize(sums)  # equals the normalized mean
    return [{"embedding": embedding} for embedding in embeddings.tolist()]


def score_batch(model: Any, tokenizer: Any, inputs: ModelInputs) -> ResultRecords:
    token_ids = inputs["input_ids"]
    token_mask = inputs["attention_mask"].bool()
    shifted_ids = torch.nn.functional.pad(token_ids[:, :-1], (1, 0), value=tokenizer.bos_token_id)
    # Causal attention never attends to right padding, so it needs no mask. The head skips the padding.
    hidden_states = model.base_model(shifted_ids, use_cache=False).last_hidden_state
    logprobs = model.get_output_embeddings()(hidden_states[token_mask]).float().log_softmax(-1)  # [tokens, vocab]
    token_logprobs = logprobs.gather(1, token_ids[token_mask][:, None])[:, 0]
    lengths = token_mask.sum(1).tolist()
    return [
        {
            "logprob": row_logprobs.sum().item(),
            "token_logprobs": row_logprobs.tolist(),
            "is_greedy": torch.equal(row_logprobs, max_logprobs),
        }
        for row_logprobs, max_logprobs in zip(
            token_logprobs.split(lengths), logprobs.amax(-1).split(lengths), strict=True
        )
    ]


def fill_masks(model: Any, tokenizer: Any, inputs: ModelInputs) -> ResultRecords:
    is_masked = inputs["input_ids"] == tokenizer.mask_token_id
    hidden_states = model.base_model(**inputs).last_hidden_state
    probabilities = model.cls(hidden_states[is_masked]).float().softmax(-1)  # BERT's head: [masks, vocab]
    top_scores, top_token_ids = probabilities.topk(PREDICTIONS_PER_MASK)
    predictions_by_mask = (
        [
            {"token": tokenizer.decode(token_id), "token_id": token_id, "score": score}
            for token_id, score in zip(token_ids, scores, strict=True)
        ]
        for token_ids, scores in zip(top_token_ids.tolist(), top_scores.tolist(), strict=True)
    )
    return [{"predictions": list(islice(predictions_by_mask, mask_count))} for mask_count in is_masked.sum(1).tolist()]


def save_logits(model: Any, tokenizer: Any, inputs: ModelInputs) -> ResultRecords:
    logits = model(**inputs).logits.float()  # [batch, tokens, vocab]
    lengths = inputs["attention_mask"].sum(1).tolist()
    tensors = {str(index): logits[index, :length] for index, length in enumerate(lengths)}
    path = Path(f"{uuid4()}.safetensors")
    save_file(tensors, path)
    return [{"file": path.name, "key": key} for key in tensors]


TASKS: dict[str, tuple[Any, Callable[[Any, Any, ModelInputs], ResultRecords]]] = {
    "classify": (AutoModelForSequenceClassification, classify_batch),
    "embed": (AutoModel, embed_batch),
    "score": (AutoModelForCausalLM, score_batch),
    "fill_mask": (AutoModelForMaskedLM, fill_masks),
    "forward": (AutoModelForMaskedLM, save_logits),
}


def load_model(job: BenchmarkJob, tokenizer: Any, batch_size: int) -> PrefillFunction:
    model_class, process_batch = TASKS[job.task]
    model = model_class.from_pretrained(job.model, dtype=job.dtype)
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    @torch.inference_mode()
    def process_prompts(prompts: list[list[int]]) -> ResultRecords:
        records: dict[int, dict[str, Any]] = {}
        for row_indices, inputs in batch_by_length(prompts, job.max_rows or batch_size, tokenizer):
            records.update(zip(row_indices, process_batch(model, tokenizer, inputs), strict=True))
        return [records[index] for index in range(len(prompts))]

    return process_prompts
