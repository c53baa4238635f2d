"""int8 on tokens with outlier activations."""

import pytest
import torch

from orchestrator.kernels.interface import LinearShape
from orchestrator.kernels.quantize import select_outlier_columns, split_outliers
from orchestrator.kernels.registry import create_kernels

OUT_FEATURES = 150
IN_FEATURES = 200
OUTLIER_COLUMN = 197


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def test_selection_finds_large_weights_in_any_chunk():
    weight = torch.randn(OUT_FEATURES, IN_FEATURES)
    weight[0, 5] = 8
    weight[:, 9] *= 0.1
    weight[-1, 9] = 2  # below most columns' maximum, but large for its own column
    weight[:, 11] = 0
    columns = select_outlier_columns(weight.split(64))
    assert columns == select_outlier_columns([weight])
    assert len(set(columns)) == 16
    assert {5, 9} <= set(columns)
    assert 11 not in columns
    assert select_outlier_columns([weight[:, :32]]) == ()


def test_only_dominated_tokens_are_split():
    x = torch.tensor([[3.0, 1.0, 1.0], [1.0, 1.0, 1.0]])
    remainder, outliers = split_outliers(x, torch.tensor([0]))
    assert remainder.tolist() == [[0, 1, 1], [1, 1, 1]]
    assert outliers.tolist() == [[3], [0]]


@pytest.mark.parametrize("backend", ["compiled", "plain"])
@pytest.mark.parametrize(("gated", "group_size"), [(False, None), (True, None), (False, 32)])
def test_outlier_does_not_increase_error(monkeypatch, backend, gated, group_size):
    monkeypatch.setenv("ORCHESTRATOR_KERNELS", backend)
    weights = torch.randn(2 if gated else 1, OUT_FEATURES, IN_FEATURES).bfloat16().float()
    weights[:, :, OUTLIER_COLUMN] = (weights[:, :, OUTLIER_COLUMN] * 1e-3).bfloat16().float()
    weights[:, 0, OUTLIER_COLUMN] = 6
    x = torch.randn(20, IN_FEATURES)
    is_outlier_token = torch.arange(len(x)) % 7 == 0
    x[is_outlier_token, OUTLIER_COLUMN] = 3000
    expected = (x @ weights.mT).prod(0)

    def run_linear(outlier_columns):
        shape = LinearShape(
            OUT_FEATURES, IN_FEATURES, torch.int8, gated=gated, group_size=group_size, outlier_columns=outlier_columns
        )
        layer = create_kernels(3, "int8", 16).create_linear(shape)
        for gate_up_index, weight in enumerate(weights):
            layer.load_weight(0, weight[:70], None, gate_up_index)
            layer.load_weight(70, weight[70:].T.contiguous().T, None, gate_up_index)
        output = torch.empty_like(expected)
        layer(x, output)
        return output

    def compute_relative_errors(output):
        """Per token, excluding output 0, whose large value would hide the other errors."""
        return (output - expected)[:, 1:].norm(dim=1) / expected[:, 1:].norm(dim=1)

    output = run_linear(select_outlier_columns(weights))
    int8_only_output = run_linear(())
    assert compute_relative_errors(output).max() < 0.03
    assert compute_relative_errors(int8_only_output)[is_outlier_token].min() > 0.5
    assert torch.equal(output[~is_outlier_token], int8_only_output[~is_outlier_token])
    torch.testing.assert_close(output[is_outlier_token, 0], expected[is_outlier_token, 0], rtol=1e-3, atol=0)
