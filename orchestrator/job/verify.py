"""`mode=verify`: compares the job's results on a sample of rows with those of the reference library."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor

from orchestrator.data.rows import InputRow
from orchestrator.engine.request import PoolingParams, Request
from orchestrator.errors import JobError
from orchestrator.external_engines.load_config import ExternalLoadConfig
from orchestrator.external_engines.loading import load_model
from orchestrator.job.planning.workload import measure_workload
from orchestrator.job.session import Session
from orchestrator.job.verify_sentence_transformers import compute_reference_outputs
from orchestrator.processing.input_processor import ProcessedRow

SAMPLE_ROW_COUNT = 16
TOLERANCE = 1e-4
_MAX_COMPARED_POSITIONS = 64  # per row, evenly spaced: the logits of all positions of a long row can take gigabytes


@dataclass
class VerificationResult:
    library: str = "transformers"
    output_name: str = "logit"
    row_count: int = 0
    compared_count: int = 0  # excludes rows with do_sample=true, for which the random numbers differ
    matching_count: int = 0
    tie_count: int = 0  # rows that diverge only where the reference's two largest logits are within TOLERANCE
    max_absolute_difference: float = 0.0
    max_relative_difference: float = 0.0  # relative to the largest reference value

    @property
    def passed(self) -> bool:
        all_rows_match = self.matching_count + self.tie_count == self.compared_count
        return all_rows_match and self.max_relative_difference <= TOLERANCE

    def record_difference(self, actual: Tensor, expected: Tensor, scale: float) -> float:
        """Update the maxima with one row's outputs, and return their largest difference divided by `scale`."""
        difference = float((actual - expected).abs().nan_to_num(nan=math.inf, posinf=math.inf).max())
        relative_difference = difference / scale if 0 < scale < math.inf else difference
        self.max_absolute_difference = max(self.max_absolute_difference, difference)
        self.max_relative_difference = max(self.max_relative_difference, relative_difference)
        return relative_difference

    def __str__(self) -> str:
        summary = f"Agreement with {self.library}: {self.matching_count} of {self.compared_count} rows"
        if self.tie_count:
            summary += f" ({self.tie_count} more diverge only at tied logits)"
        if self.compared_count < self.row_count:
            summary += "; outputs with do_sample=true cannot be compared"
        return (
            f"{summary}\nLargest {self.output_name} difference: {self.max_absolute_difference:.2g} "
            f"({self.max_relative_difference:.2g} of the largest)"
        )


def sample_rows(rows: Iterable[InputRow], seed: int) -> list[InputRow]:
    """Return up to SAMPLE_ROW_COUNT rows, by reservoir sampling."""
    reservoir: list[InputRow] = []
    rng = random.Random(seed)
    for index, row in enumerate(rows):
        if index < SAMPLE_ROW_COUNT:
            reservoir.append(row)
            continue
        slot = rng.randrange(index + 1)
        if slot < SAMPLE_ROW_COUNT:
            reservoir[slot] = row
    return reservoir


def verify_rows(session: Session, rows: list[InputRow]) -> VerificationResult:
    """Run the valid `rows` on the session's ranks, stop the ranks, and compare with the reference in float32."""
    model = session.model
    uses_sentence_transformers = model.pooling_config.is_sentence_transformers and session.config.model.init != "random"
    if uses_sentence_transformers and not find_spec("sentence_transformers"):
        raise JobError(
            f"mode=verify compares {model.files.name} with sentence-transformers; "
            "install orchestrator's [sentence-transformers] extra"
        )
    load_config = model.build_load_config("transformers")
    valid_rows = [row for row in session.input_processor.process_rows(rows) if row.request]
    workload = measure_workload(model.task.name, _get_requests(valid_rows))
    assert workload is not None
    session.start_workers(session.find_plans(workload)[0])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if uses_sentence_transformers:
        return _verify_with_sentence_transformers(session, valid_rows)
    return _verify_with_transformers(session, valid_rows, load_config)


def _get_requests(rows: list[ProcessedRow]) -> list[Request]:
    return [row.request for row in rows if row.request]


def _run_rows(session: Session, rows: list[ProcessedRow]) -> dict[int, dict[str, Any]]:
    """Return the result records, keyed by row index."""
    records = {record["index"]: record for batch in session.dispatch_rows(rows) for record in batch}
    for record in records.values():
        if "error" in record:
            raise JobError(f"a row failed: {record['error']}")
    return records


def _verify_with_sentence_transformers(session: Session, rows: list[ProcessedRow]) -> VerificationResult:
    """Compare final embeddings or scores. The reference tokenizes each row's text itself."""
    is_cross_encoder = session.model.pooling_config.is_cross_encoder
    records = _run_rows(session, rows)
    session.stop_workers()

    result = VerificationResult("sentence-transformers", "score" if is_cross_encoder else "embedding")
    result.row_count = len(rows)
    result.compared_count = len(rows)
    expected_outputs = compute_reference_outputs(session, rows)
    scale = max(float(expected.abs().max()) for expected in expected_outputs)
    for processed_row, expected in zip(rows, expected_outputs, strict=True):
        record = records[processed_row.row.index]
        actual = torch.tensor(list(record["scores"].values()) if is_cross_encoder else record["embedding"])
        if result.record_difference(actual, expected, scale) <= TOLERANCE:
            result.matching_count += 1
    return result


def _verify_with_transformers(
    session: Session, rows: list[ProcessedRow], load_config: ExternalLoadConfig
) -> VerificationResult:
    """Compare the logits of each row's tokens, and the generated tokens."""
    requests = _get_requests(rows)
    generation_records = _run_rows(session, [row for row in rows if row.request and not row.request.pooling_params])
    output_token_ids = {index: record["token_ids"] for index, record in generation_records.items()}
    logits_requests = [
        _build_logits_request(request, output_token_ids.get(request.request_id, [])) for request in requests
    ]
    logits_rows = [row._replace(request=request) for row, request in zip(rows, logits_requests, strict=True)]
    logits_records = _run_rows(session, logits_rows)
    session.stop_workers()

    reference_model = load_model(load_config, "float32")
    result = VerificationResult(row_count=len(requests))
    for request, logits_request in zip(requests, logits_requests, strict=True):
        expected = _compute_reference_logits(reference_model, logits_request, session.model.task.head_kind)
        actual = torch.from_numpy(logits_records[request.request_id]["logits"]).view_as(expected)
        result.record_difference(actual, expected, scale=float(expected.abs().max()))
        if request.pooling_params:
            diverged_logits = expected[actual.argmax(-1) != expected.argmax(-1)]
        elif request.sampling_params.do_sample:
            continue
        else:
            token_ids = output_token_ids[request.request_id]
            diverged_logits = _find_diverged_logits(reference_model, session, request, token_ids)
        result.compared_count += 1
        if len(diverged_logits) == 0:
            result.matching_count += 1
        elif _are_all_tied(diverged_logits):
            result.tie_count += 1
    return result


def _are_all_tied(logits: Tensor) -> bool:
    """Return whether the two largest `logits` [positions, outputs] are within TOLERANCE at every position."""
    largest, second_largest = logits.topk(2).values.unbind(-1)
    return bool((largest - second_largest).max() <= TOLERANCE)


def _build_logits_request(request: Request, output_token_ids: list[int]) -> Request:
    """Return a task=forward request for the logits at the positions that determine the result of `request`."""
    token_ids = request.prompt_token_ids + output_token_ids[:-1]
    sampled_positions = range(len(request.prompt_token_ids) - 1, len(token_ids))
    params = request.pooling_params or PoolingParams("forward", sampled_positions)
    stride = math.ceil(len(params.positions) / _MAX_COMPARED_POSITIONS)
    params = params._replace(task="forward", positions=params.positions[::stride])
    return Request(request.request_id, request.encoder_token_ids, token_ids, pooling_params=params)


@torch.no_grad()
def _compute_reference_logits(reference_model: Any, request: Request, head_kind: str) -> Tensor:
    """Return the logits, or without a head the hidden states, as [positions, outputs]."""
    params = request.pooling_params
    assert params is not None
    inputs = {
        "input_ids": request.encoder_token_ids or request.prompt_token_ids,
        "token_type_ids": params.token_type_ids,
    }
    if request.encoder_token_ids:
        inputs["decoder_input_ids"] = request.prompt_token_ids
    elif getattr(reference_model.config, "is_encoder_decoder", False):
        reference_model = reference_model.get_encoder()
    outputs = reference_model(**{name: torch.tensor([ids]) for name, ids in inputs.items() if ids}, return_dict=True)
    if head_kind == "labels":
        return outputs.logits
    values = outputs.last_hidden_state if head_kind == "none" else outputs.logits
    return values[0, list(params.positions)]


def _find_diverged_logits(reference_model: Any, session: Session, request: Request, token_ids: list[int]) -> Tensor:
    """Return the reference's logits [1, vocabulary] where its output first differs from `token_ids`, or no rows."""
    reference_token_ids = _generate_reference(reference_model, session, request)
    if reference_token_ids == token_ids:
        return torch.empty(0, session.model.spec.vocabulary)
    token_pairs = enumerate(zip(reference_token_ids, token_ids, strict=False))
    divergence_index = next((index for index, (expected, actual) in token_pairs if expected != actual), 0)
    common_prefix = request.prompt_token_ids + token_ids[:divergence_index]
    params = PoolingParams("forward", [len(common_prefix) - 1])
    logits_request = request._replace(prompt_token_ids=common_prefix, pooling_params=params)
    return _compute_reference_logits(reference_model, logits_request, "vocabulary")


def _generate_reference(reference_model: Any, session: Session, request: Request) -> list[int]:
    """Return the new tokens of transformers' `generate` with the settings of `request`."""
    prompt_token_ids = request.prompt_token_ids
    arguments = {
        name: _convert_tuples_to_lists(value)
        for name, value in asdict(request.sampling_params).items()
        if name not in ("seed", "logprobs")
    }
    arguments |= {
        "max_new_tokens": request.max_new_tokens,
        "min_new_tokens": max(request.min_new_tokens, 0),
        "max_length": None,
        "min_length": None,
        "num_return_sequences": 1,
        "pad_token_id": 0,
    }
    if request.sampling_params.stop_strings:
        arguments["tokenizer"] = session.model.tokenizer.hf_tokenizer
    if request.encoder_token_ids:
        arguments["decoder_input_ids"] = torch.tensor([prompt_token_ids])
        arguments["decoder_start_token_id"] = prompt_token_ids[0]
    input_ids = torch.tensor([request.encoder_token_ids or prompt_token_ids])
    sequences = reference_model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **arguments)
    return sequences[0, len(prompt_token_ids) :].tolist()


def _convert_tuples_to_lists(value: Any) -> Any:
    """transformers expects lists, and None for an empty one."""
    if not isinstance(value, tuple):
        return value
    return [_convert_tuples_to_lists(item) for item in value] or None
