"""Computes the reference results of `mode=verify` for a checkpoint that sentence-transformers saved."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from orchestrator.config.schema import auto_to_none
from orchestrator.engine.request import Request
from orchestrator.job.session import Session
from orchestrator.processing.input_processor import ProcessedRow


@torch.no_grad()
def compute_reference_outputs(session: Session, rows: list[ProcessedRow]) -> list[Tensor]:
    """Return each row's embedding [embedding_size], or a cross-encoder's scores [labels]."""
    is_cross_encoder = session.model.pooling_config.is_cross_encoder
    reference_model = _load_reference_model(session)
    run_model = reference_model.predict if is_cross_encoder else reference_model.encode
    processing_kwargs = {"chat_template": session.config.input.chat_template_kwargs}
    # input.chat=false overrides the checkpoint's chat template, which the reference always applies.
    applies_same_template = session.config.input.chat is not False or not session.model.pooling_config.message_format
    outputs = []
    for processed_row in rows:
        assert processed_row.request is not None
        raw_input = session.input_processor.get_raw_input(processed_row.row)
        if not applies_same_template or not isinstance(raw_input, str | tuple):
            output = _run_token_ids(reference_model, processed_row.request, is_cross_encoder)
        else:
            output = run_model(
                [raw_input], convert_to_tensor=True, show_progress_bar=False, processing_kwargs=processing_kwargs
            )
        outputs.append(output.flatten())
    return outputs


def _load_reference_model(session: Session) -> Any:
    """Load the model in float32, with the job's explicit truncation settings."""
    import sentence_transformers  # an optional dependency

    config = session.config
    files = session.model.files
    files.fetch_module_files()
    is_cross_encoder = session.model.pooling_config.is_cross_encoder
    model_class = sentence_transformers.CrossEncoder if is_cross_encoder else sentence_transformers.SentenceTransformer
    model = model_class(
        str(files.root.directory),
        device="cpu",
        trust_remote_code=config.model.trust_remote_code,
        model_kwargs={"dtype": torch.float32},
    )
    if config.input.truncate in ("left", "right"):
        model.tokenizer.truncation_side = config.input.truncate
    max_length = auto_to_none(config.planner.max_length)
    if max_length:
        model.max_seq_length = min(model.max_seq_length or max_length, max_length)
    return model.eval()


def _run_token_ids(reference_model: Any, request: Request, is_cross_encoder: bool) -> Tensor:
    """Run the request's own token ids, for a row that `encode` and `predict` cannot take as plain text."""
    assert request.pooling_params is not None
    input_ids = torch.tensor([request.encoder_token_ids or request.prompt_token_ids])
    features = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    if request.pooling_params.token_type_ids:
        features["token_type_ids"] = torch.tensor([request.pooling_params.token_type_ids])
    features = reference_model(features)
    if is_cross_encoder:
        return reference_model.activation_fn(features["scores"])
    return features["sentence_embedding"][:, : reference_model.truncate_dim]
