"""The pass criterion of `mode=verify`."""

import math

import pytest
import torch

from orchestrator.job.verify import VerificationResult


@pytest.mark.parametrize(("actual_value", "should_pass"), [(2.0001, True), (2.01, False), (math.nan, False)])
def test_difference_beyond_tolerance_or_nan_fails(actual_value, should_pass):
    result = VerificationResult()
    result.record_difference(torch.tensor([1.0, actual_value]), torch.tensor([1.0, 2.0]), scale=2.0)
    assert result.passed == should_pass
