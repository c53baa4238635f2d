"""Converts the engine's outputs to result records, which are the lines of results.jsonl."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.rows import InputRow
from orchestrator.engine.request import CompletionOutput, Request, RequestOutput
from orchestrator.processing.detokenizer import decode_continuation, remove_stop_string
from orchestrator.processing.input_processor import AnnotatedRow
from orchestrator.processing.model_resolver import ResolvedModel

_FLOAT32_SIGNIFICANT_DIGITS = 9


def build_error_record(row: InputRow, error: str) -> dict[str, Any]:
    return {"index": row.index, "line": row.line, "input": row.fields, "error": error}


class OutputProcessor:
    def __init__(self, model: ResolvedModel) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._output_modules = model.output_modules

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The text of each token id, against which stop strings are matched."""
        return self._tokenizer.build_token_bytes(self._model.spec.vocabulary)

    def build_record(self, row: InputRow, request: Request, output: RequestOutput) -> dict[str, Any]:
        """`row` is the one that `InputProcessor.process_rows` yielded with `request`."""
        if output.error:
            return build_error_record(row, f"line {row.line}: {output.error}")
        record = {"index": row.index, "line": row.line, "input": row.fields}
        if request.pooling_params and output.pooling_output is not None:
            record |= self._build_pooling_fields(request.pooling_params.task, output.pooling_output)
            record["prompt_tokens"] = _count_prompt_tokens(request)
        else:
            is_chat_reply = isinstance(row, AnnotatedRow) and row.is_chat_reply
            continues_prompt = not is_chat_reply and not request.encoder_token_ids
            best_fields, *alternatives = [
                self._build_completion_fields(request, completion, continues_prompt)
                for completion in output.completions
            ]
            record |= best_fields
            if alternatives:
                record["alternatives"] = alternatives
        if isinstance(row, AnnotatedRow) and row.is_truncated:
            record["truncated"] = True
        return record

    def _build_pooling_fields(self, pooler_task: str, values: NDArray[Any]) -> dict[str, Any]:
        """`values` is the pooler's output: [hidden_size] for `embed`, else [positions, values of the task]."""
        if pooler_task == "forward":
            return {"logits": values[0] if self._model.task.head_kind == "labels" else values}
        if pooler_task == "score":
            logprobs, is_argmax = values.T.astype(float)
            return {
                "logprob": float(logprobs.sum()),
                "token_logprobs": logprobs.tolist(),
                "is_greedy": bool(is_argmax.all()),
            }
        if pooler_task == "fill_mask":
            token_ids, scores = np.hsplit(values, 2)  # each [masks, predictions]
            return {"predictions": list(map(self._build_predictions, token_ids.tolist(), scores.tolist()))}
        if self._model.task.name == "embed":
            return {"embedding": _round_for_json(self._output_modules.apply(values))}
        return self._build_label_fields(values if pooler_task == "embed" else values[0])

    def _build_label_fields(self, outputs: NDArray[Any]) -> dict[str, Any]:
        if self._model.pooling_config.is_cross_encoder:
            scores = self._output_modules.apply(outputs).astype(float)
            best_index = int(scores.argmax())
        else:
            scores = self._compute_label_scores(outputs.astype(float))
            best_index = int(outputs.argmax())
        id2label = self._model.hf_config.id2label
        labels = [id2label.get(index, f"LABEL_{index}") for index in range(len(scores))]
        return {"label": labels[best_index], "scores": dict(zip(labels, scores.tolist(), strict=True))}

    def _compute_label_scores(self, logits: NDArray[Any]) -> NDArray[Any]:
        """Apply the activation of transformers' text-classification pipeline to `logits` [labels]."""
        problem_type = self._model.hf_config.problem_type
        if problem_type == "regression":
            return logits
        if problem_type == "multi_label_classification" or len(logits) == 1:
            return np.exp(logits - np.logaddexp(logits, 0))  # sigmoid
        return np.exp(logits - np.logaddexp.reduce(logits))  # softmax

    def _build_predictions(self, token_ids: list[float], scores: list[float]) -> list[dict[str, Any]]:
        return [
            {
                "token": self._tokenizer.decode_tokens([token_id], skip_special_tokens=False),
                "token_id": token_id,
                "score": score,
            }
            for token_id, score in zip(map(int, token_ids), scores, strict=True)
        ]

    def _build_completion_fields(
        self, request: Request, completion: CompletionOutput, continues_prompt: bool
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "output": self._decode_completion(request, completion, continues_prompt),
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "prompt_tokens": _count_prompt_tokens(request),
        }
        if request.sampling_params.logprobs:
            fields["logprobs"] = completion.logprobs
        return fields

    def _decode_completion(self, request: Request, completion: CompletionOutput, continues_prompt: bool) -> str | None:
        if not self._tokenizer.is_available:
            return None
        prompt_ids = request.prompt_token_ids
        output_ids = completion.token_ids
        if continues_prompt:
            text = decode_continuation(self._tokenizer, prompt_ids, output_ids)
        else:
            text = self._tokenizer.decode_tokens(output_ids)
        stop_strings = request.sampling_params.stop_strings
        if not stop_strings or not text:
            return text
        special_token_ids = self._tokenizer.special_token_ids
        return remove_stop_string(text, prompt_ids, output_ids, stop_strings, self.token_bytes, special_token_ids)


def _count_prompt_tokens(request: Request) -> int:
    return len(request.encoder_token_ids or request.prompt_token_ids)


def _round_for_json(values: NDArray[Any]) -> list[float]:
    """Round to float32's precision relative to the largest value. Printing all 17 digits would take twice as long."""
    _, binary_exponent = math.frexp(np.abs(values).max())
    decimal_exponent = binary_exponent * 3 // 10
    return values.astype(float).round(_FLOAT32_SIGNIFICANT_DIGITS - decimal_exponent).tolist()
