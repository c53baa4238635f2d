import os
from functools import cache

# Idle OpenMP threads of the reference model would busy-wait and compete with the ranks and other tests.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before any library imports Triton

from support import tiny_models


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function from a key of `tiny_models.MODEL_FACTORIES` to the directory of that model's checkpoint."""
    return cache(lambda name: tiny_models.save_model(name, tmp_path_factory.mktemp(name)))
