"""Linear layers over the compiled GEMM."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.forward_batch import ACTIVATIONS
from orchestrator.kernels.cpu import gemm, packing, pruned_argmax
from orchestrator.kernels.cpu.activation_quantization import ZERO_POINT, count_scratch_floats
from orchestrator.kernels.cpu.allocator import ArenaAllocator, allocate_mmap
from orchestrator.kernels.cpu.kernel_graph import KernelLauncher
from orchestrator.kernels.cpu.pointers import DTYPE_TAGS, FLOAT32_TAG, get_address
from orchestrator.kernels.cpu.simd import HALF_LANES, LANES
from orchestrator.kernels.interface import ArgmaxResult, ChannelStats, Linear, LinearShape
from orchestrator.kernels.quantization_layout import count_scale_groups, pad_in_features
from orchestrator.kernels.quantize import (
    SmoothedInt8Linear,
    apply_hadamard,
    apply_scales,
    dequantize_matrix,
    quantize_matrix,
    quantize_rotated,
)

# By element size. The packing kernels copy bits, so one specialization per size serves every dtype.
_BITS_DTYPES = {2: torch.int16, 4: torch.int32}
_BITS_TAGS = {2: np.int16(0), 4: np.int32(0)}

# Pruning costs more than it saves above this fraction of rescored panels, averaged over at least this many tokens.
_MAX_RESCORED_FRACTION = 0.12
_MIN_SAMPLED_TOKENS = 256


class _ErrorBounds(NamedTuple):
    """The largest L2 norms among each panel's weight rows, [panels]."""

    weight_error_norms: Tensor  # of the rounding errors
    weight_norms: Tensor  # of the quantized rows


class PackedLinear(Linear):
    """A layer whose weights are packed in panels, each with its epilogue vectors: see `gemm`."""

    def __init__(
        self,
        shape: LinearShape,
        thread_count: int,
        allocator: ArenaAllocator,
        launcher: KernelLauncher,
        use_bfloat16_dot: bool,
        transient: bool,
    ) -> None:
        self.shape = shape
        # bfloat16 is packed in pairs, which needs an even in_features.
        self.dtype = torch.float32 if shape.dtype == torch.bfloat16 and shape.in_features % 2 else shape.dtype
        self._is_quantized = self.dtype == torch.int8
        self.converts_activations = self._is_quantized or (use_bfloat16_dot and self.dtype == torch.bfloat16)
        self._thread_count = thread_count
        self._allocator = allocator
        self._launcher = launcher
        self._b_tag = DTYPE_TAGS[self.dtype].packed
        self._a_tag = self._b_tag if self.converts_activations else FLOAT32_TAG

        pack_factor = self._b_tag.itemsize // self.dtype.itemsize
        padded_features = pad_in_features(shape.in_features) if self._is_quantized else shape.in_features
        self._k_steps = padded_features // pack_factor
        self._panel_width = HALF_LANES if shape.gated else LANES
        self.panel_count = -(-shape.out_features // self._panel_width)
        allocate = allocator.allocate_staging if transient else allocator.allocate_persistent
        self._panels = allocate((self.panel_count, self._k_steps, LANES), _BITS_DTYPES[self._b_tag.itemsize])
        if shape.out_features % self._panel_width:
            self._panels[-1] = 0  # stale bits in unused lanes could be denormals, which are slow

        vector_count = 1
        steps_per_scale_group = 0
        if self._is_quantized:
            vector_count = gemm.FIRST_SCALE_VECTOR + count_scale_groups(shape.in_features, shape.group_size)
            steps_per_scale_group = (shape.group_size or 0) // pack_factor
        self._epilogue_vectors = torch.zeros(self.panel_count, vector_count, LANES)
        self._outlier_columns = torch.tensor(shape.outlier_columns, dtype=torch.int64)
        self._outlier_panels = torch.zeros(self.panel_count, len(shape.outlier_columns), LANES, dtype=torch.bfloat16)

        descriptor = gemm.GemmDescriptor(
            in_features=shape.in_features,
            out_features=shape.out_features,
            panels_address=self._panels.data_ptr(),
            k_steps=self._k_steps,
            epilogue_vectors_address=self._epilogue_vectors.data_ptr(),
            epilogue_vectors_per_panel=vector_count,
            steps_per_scale_group=steps_per_scale_group,
            activation=ACTIVATIONS.index(shape.activation),
            is_gated=shape.gated,
            outlier_columns_address=self._outlier_columns.data_ptr() if shape.outlier_columns else 0,
            outlier_panels_address=self._outlier_panels.data_ptr(),
        )
        self._descriptor = np.array(descriptor, np.int64)
        self._descriptor_address = self._descriptor.ctypes.data

    def load_weight(self, start: int, weight: Tensor, bias: Tensor | None, gate_up_index: int = 0) -> None:
        if self._is_quantized:
            qweight, scales = quantize_matrix(weight, self.shape.group_size)
            self.load_quantized_weight(start, qweight, scales, bias, gate_up_index)
            if self.shape.outlier_columns:
                outlier_weight = weight.index_select(1, self._outlier_columns).bfloat16()
                self._pack_rows(start, outlier_weight, self._outlier_panels, gate_up_index)
            return
        can_view_as_pairs = weight.stride(1) == 1 and weight.stride(0) % 2 == 0 and weight.storage_offset() % 2 == 0
        if weight.dtype != self.dtype or (self.dtype == torch.bfloat16 and not can_view_as_pairs):
            weight = allocate_mmap(weight.shape, self.dtype).copy_(weight)
        self._pack_rows(start, weight, self._panels, gate_up_index)
        if bias is not None:
            self._pack_rows(start, bias.float()[:, None], self._epilogue_vectors, gate_up_index)

    def load_quantized_weight(
        self, start: int, qweight: Tensor, scales: Tensor, bias: Tensor | None, gate_up_index: int = 0
    ) -> Tensor:
        """Load `qweight` [rows, padded in_features] and `scales` [rows, groups], and return their product."""
        rotated_weight = apply_scales(qweight, scales, self.shape.group_size)
        bias = torch.zeros(len(qweight)) if bias is None else bias.float()
        zero_point_correction = -ZERO_POINT * rotated_weight.sum(1)
        epilogue_values = torch.column_stack([bias, zero_point_correction, scales])
        self._pack_rows(start, qweight.contiguous(), self._panels, gate_up_index)
        self._pack_rows(start, epilogue_values, self._epilogue_vectors, gate_up_index)
        return rotated_weight

    def __call__(self, x: Tensor, out: Tensor, add: bool = False, token_bias: Tensor | None = None) -> None:
        self._launch_gemm(
            x, token_bias, out.data_ptr(), out.stride(0), gemm.ADD_TO_OUTPUT if add else gemm.STORE_OUTPUT
        )

    def compute_argmax(self, x: Tensor, token_bias: Tensor | None = None) -> ArgmaxResult | None:
        if not self._is_quantized or token_bias is None:
            return None
        zeros = torch.zeros(self.panel_count)  # the layer is its own approximation
        result, _ = self.compute_pruned_argmax(x, token_bias, self, x, token_bias, _ErrorBounds(zeros, zeros))
        return result

    def compute_pruned_argmax(
        self,
        x: Tensor,
        token_bias: Tensor,
        exact: PackedLinear,
        exact_x: Tensor,
        exact_token_bias: Tensor | None,
        error_bounds: _ErrorBounds,
    ) -> tuple[ArgmaxResult, int]:
        """Return the argmax of `exact`, which this int8 layer approximates, and the number of rescored panels."""
        token_count = len(x)
        # The scratch buffer holds this layer's converted activations, which start with their quantization parameters,
        # then the panel maxima, then the exact layer's converted activations.
        activation_floats = self._count_scratch_floats(token_count)
        maxima_floats = token_count * self.panel_count
        total_floats = activation_floats + maxima_floats + exact._count_scratch_floats(token_count)
        quant_params_address = self._allocator.reserve_scratch(total_floats)
        maxima_address = quant_params_address + torch.float32.itemsize * activation_floats
        exact_scratch_address = maxima_address + torch.float32.itemsize * maxima_floats
        self._launch_gemm(x, token_bias, maxima_address, self.panel_count, gemm.STORE_PANEL_MAXIMA)

        argmax_indices = np.empty(token_count, np.int64)
        max_logits = np.empty(token_count, np.float32)
        rescored_counts = np.zeros(token_count, np.int64)
        pruned_argmax.rescore_panels(
            self._thread_count,
            exact_x.data_ptr(),
            exact_x.stride(0),
            get_address(exact_token_bias),
            exact_scratch_address,
            exact._a_tag,
            exact._b_tag,
            exact._descriptor_address,
            maxima_address,
            quant_params_address,
            error_bounds.weight_error_norms.data_ptr(),
            error_bounds.weight_norms.data_ptr(),
            argmax_indices,
            max_logits,
            rescored_counts,
        )
        result = ArgmaxResult(torch.from_numpy(argmax_indices), torch.from_numpy(max_logits))
        return result, int(rescored_counts.sum())

    def gather_embeddings(self, token_ids: Tensor) -> Tensor:
        rows = _gather_rows(self._panels, token_ids).view(self.dtype)
        if not self._is_quantized:
            return rows
        scales = _gather_rows(self._epilogue_vectors, token_ids)[:, gemm.FIRST_SCALE_VECTOR :]
        return dequantize_matrix(rows, scales, self.shape.group_size)[:, : self.shape.in_features]

    def _count_scratch_floats(self, token_count: int) -> int:
        return count_scratch_floats(token_count, self._k_steps, self._thread_count) if self.converts_activations else 0

    def _launch_gemm(
        self, x: Tensor, token_bias: Tensor | None, output_address: int, output_stride: int, output_mode: int
    ) -> None:
        token_count = x.shape[0]
        scratch_address = 0
        if self.converts_activations:
            scratch_address = self._allocator.reserve_scratch(self._count_scratch_floats(token_count))
        self._launcher.launch_kernel(
            gemm.run_gemm,
            self._thread_count,
            x.data_ptr(),
            x.stride(0),
            token_count,
            get_address(token_bias),
            scratch_address,
            self._a_tag,
            self._b_tag,
            self._descriptor_address,
            output_address,
            output_stride,
            output_mode,
        )

    def _pack_rows(self, start: int, rows: Tensor, panels: Tensor, gate_up_index: int) -> None:
        """Copy `rows` [row_count, K] to the output features from `start` on, in `panels` [panels, k_steps, LANES]."""
        elements = rows.view(panels.dtype)
        row_count, k_steps = elements.shape
        packing.pack_rows(
            self._thread_count,
            elements.data_ptr(),
            _BITS_TAGS[panels.itemsize],
            elements.stride(0),
            elements.stride(1),
            row_count,
            k_steps,
            start,
            self._panel_width,
            panels.data_ptr() + panels.itemsize * gate_up_index * HALF_LANES,
        )


def _gather_rows(panels: Tensor, row_ids: Tensor) -> Tensor:
    """Return the rows `row_ids` of `panels` [panels, k_steps, LANES], as [len(row_ids), k_steps]."""
    k_steps = panels.shape[1]
    row_ids = row_ids.contiguous()
    rows = panels.new_empty(len(row_ids), k_steps)
    bits_tag = _BITS_TAGS[panels.itemsize]
    packing.gather_rows(panels.data_ptr(), bits_tag, k_steps, row_ids.data_ptr(), len(row_ids), rows.data_ptr())
    return rows


class PrunedArgmaxHead(Linear):
    """A float LM head with an int8 copy that prunes its argmax. Pruning turns off if too many panels are rescored."""

    def __init__(self, exact: PackedLinear, quantized: PackedLinear, stats: ChannelStats) -> None:
        self._exact = exact
        self._quantized = quantized
        self._smoothed = SmoothedInt8Linear(quantized, stats)
        self._error_bounds = _ErrorBounds(torch.zeros(quantized.panel_count), torch.zeros(quantized.panel_count))
        self._token_count = 0
        self.rescored_panel_count = 0

    def load_weight(self, start: int, weight: Tensor, bias: Tensor | None, gate_up_index: int = 0) -> None:
        self._exact.load_weight(start, weight, bias)
        rotated_weight = apply_hadamard(self._smoothed.smooth_weight(weight.to(self._exact.dtype)))
        qweight, scales = quantize_rotated(rotated_weight.clone(), None)
        rounded_weight = self._quantized.load_quantized_weight(start, qweight, scales, bias)
        error_norms = rotated_weight.sub_(rounded_weight).norm(dim=1)
        panel_indices = torch.arange(start, start + len(weight)) // LANES
        self._error_bounds.weight_error_norms.scatter_reduce_(0, panel_indices, error_norms, "amax")
        self._error_bounds.weight_norms.scatter_reduce_(0, panel_indices, rounded_weight.norm(dim=1), "amax")

    def __call__(self, x: Tensor, out: Tensor, add: bool = False, token_bias: Tensor | None = None) -> None:
        self._exact(x, out, add)

    def compute_argmax(self, x: Tensor, token_bias: Tensor | None = None) -> ArgmaxResult | None:
        total_panel_count = self._quantized.panel_count * max(self._token_count, _MIN_SAMPLED_TOKENS)
        if self.rescored_panel_count > _MAX_RESCORED_FRACTION * total_panel_count:
            return None
        # The error bounds hold only if both layers see the same activations.
        rounded_x = x.bfloat16().float() if self._exact.converts_activations else x
        smoothed_x, mean_bias = self._smoothed.smooth_activations(rounded_x)
        result, rescored_count = self._quantized.compute_pruned_argmax(
            smoothed_x, mean_bias, self._exact, x, None, self._error_bounds
        )
        self._token_count += len(x)
        self.rescored_panel_count += rescored_count
        return result

    def gather_embeddings(self, token_ids: Tensor) -> Tensor:
        return self._exact.gather_embeddings(token_ids)
