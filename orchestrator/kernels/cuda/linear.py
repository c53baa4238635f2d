"""A linear layer on a GPU, which runs the GEMM candidate that kernel selection chose for each size of step."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from orchestrator.kernels.cuda.gemm_candidates import TOKEN_BUCKETS, list_gemm_candidates, run_reference_gemm
from orchestrator.kernels.cuda.quantization import get_token_scales, read_activations
from orchestrator.kernels.interface import FLOAT8_MAX, LinearShape
from orchestrator.kernels.reference import ReferenceLinear
from orchestrator.kernels.selection import Kernel, KernelSelector, KernelTrial, get_tolerance

_CHECKED_TOKENS = 24
_QUANTIZED_TOLERANCE = 0.05  # a few inputs may round to the other 8-bit value


class CudaLinear(ReferenceLinear):
    """It holds its weights as the reference does."""

    def __init__(self, shape: LinearShape, selector: KernelSelector, on_host: bool = False) -> None:
        super().__init__(shape, selector.device, on_host)
        self._selector = selector
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def load_weight(self, start: int, weight: Tensor, bias: Tensor | None, gate_up_index: int = 0) -> None:
        if self.weight.is_cuda and weight.is_cpu:  # the next part is read from its file while this one is copied
            staged = torch.empty(weight.shape, dtype=weight.dtype, pin_memory=True).copy_(weight)
            weight = staged.to(self.device, non_blocking=True)
        super().load_weight(start, weight, bias, gate_up_index)

    def __call__(self, x: Tensor, out: Tensor, add: bool = False, token_bias: Tensor | None = None) -> None:
        self.run_gemm(self.weight, x, out, add, token_bias)

    def run_gemm(self, weight: Tensor, x: Tensor, out: Tensor, add: bool, token_bias: Tensor | None) -> None:
        """`weight` is this layer's, on the device."""
        token_bucket = TOKEN_BUCKETS[bisect_left(TOKEN_BUCKETS, x.shape[0], hi=len(TOKEN_BUCKETS) - 1)]
        key = token_bucket, x.dtype, out.dtype, add, token_bias is not None
        if key not in self._kernels:
            shape = replace(self.shape, outlier_columns=())
            operation = f"{shape}, bias={self.has_bias}, (tokens, input, output, add, token_bias)={key}"
            candidates = list_gemm_candidates(self, token_bucket)
            create_trial = partial(self._create_trial, weight, x, out, add, token_bias, token_bucket)
            self._kernels[key] = self._selector.select_kernel(operation, candidates, create_trial) or run_reference_gemm
        self._kernels[key](self, weight, x, out, add, token_bias)

    def _create_trial(
        self, weight: Tensor, x: Tensor, out: Tensor, add: bool, token_bias: Tensor | None, token_bucket: int
    ) -> KernelTrial:
        """The trial has this layer's weights and random inputs. Wide outputs reuse `out`, to take no more memory."""
        is_narrow = add or self.shape.out_features <= self.shape.in_features
        token_count = max(x.shape[0], token_bucket - 1) if is_narrow or token_bucket <= 256 else x.shape[0]
        test_x = torch.empty(token_count, x.shape[1], dtype=x.dtype, device=self.device)
        token_scales = get_token_scales(test_x)
        if token_scales is None:
            test_x.normal_()
        else:
            values = torch.empty_like(test_x, dtype=torch.bfloat16).uniform_(-FLOAT8_MAX, FLOAT8_MAX)
            values[:, 0] = FLOAT8_MAX  # the reference then quantizes the rows to the same values
            test_x.copy_(values)
            token_scales.uniform_(0.5 / FLOAT8_MAX, 1.5 / FLOAT8_MAX)
        test_out = out if token_count == x.shape[0] and not add else out.new_empty(token_count, out.shape[1])
        test_bias = None if token_bias is None else torch.randn(token_count, device=self.device)
        rows = torch.linspace(0, token_count - 1, _CHECKED_TOKENS, device=self.device).long()
        checked_bias = None if test_bias is None else test_bias[rows]
        expected = self.compute_reference(weight, read_activations(test_x, rows), checked_bias)
        residual = float(expected.std()) if add else 0.0

        def run_candidate(kernel: Kernel) -> None:
            kernel(self, weight, test_x, test_out, add, test_bias)

        def compute_checked_rows(kernel: Kernel) -> Tensor:
            test_out.fill_(residual if add else torch.nan)
            run_candidate(kernel)
            return read_activations(test_out, rows) - residual

        weight_tolerance = _QUANTIZED_TOLERANCE if weight.itemsize == 1 else get_tolerance(weight.dtype)
        return KernelTrial(
            compute_checked_rows, expected, max(weight_tolerance, get_tolerance(out.dtype)), run_candidate
        )
