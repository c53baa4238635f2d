"""Loads a model's config.json with transformers."""

from __future__ import annotations

__lazy_modules__ = ["transformers"]

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from orchestrator.errors import JobError

_MAX_CAUSE_CHARS = 300


@contextmanager
def translate_load_errors(description: str) -> Iterator[None]:
    """Convert any exception from transformers into a `JobError` about `description`, and hide its warnings."""
    verbosity = transformers.logging.get_verbosity()
    if verbosity == transformers.logging.WARNING:  # the default; a level that was requested is kept
        transformers.logging.set_verbosity_error()
    try:
        yield
    except JobError:
        raise
    except Exception as error:  # a corrupt file can make transformers raise any exception
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARS]
        hint = "install the missing package" if isinstance(error, ImportError) else "repair it or download it again"
        raise JobError(f"{description} cannot be read ({cause}); {hint}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_hf_config(directory: Path, trust_remote_code: bool, model_name: str | None = None) -> Any:
    """Return the `transformers.PreTrainedConfig` of `directory`. Error messages refer to it as `model_name`."""
    model_name = model_name or str(directory)
    with translate_load_errors(f"the config.json of {model_name}"):
        raw_config = json.loads((directory / "config.json").read_bytes())
        model_type = raw_config.get("model_type")
        has_remote_code = "auto_map" in raw_config
        if model_type not in transformers.CONFIG_MAPPING and not (has_remote_code and trust_remote_code):
            hint = "upgrade transformers, or choose another model"
            if has_remote_code:
                hint = "to run the model's own code, set model.trust_remote_code=true"
            raise JobError(f"transformers does not know the model type {model_type!r} of {model_name}; {hint}")
        return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code)
