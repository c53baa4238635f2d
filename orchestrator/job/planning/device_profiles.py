"""The cost model's parameters for each kind of device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.executor.messages import GpuInfo
from orchestrator.planners.inputs import DeviceProfile

_NOMINAL_GPU_FLOPS = {"float32": 50e12, "float8": 1400e12, "int8": 1000e12}
_NOMINAL_GPU_16_BIT_FLOPS = 750e12
_NOMINAL_GPU_BANDWIDTH = 3e12
_SUSTAINED_FLOPS_FRACTION = 0.8  # of a lone GEMM's rate, over whole layers
_SUSTAINED_BANDWIDTH_FRACTION = 0.9


def create_cpu_profile(core_count: int, flops: float, memory_bandwidth: float) -> DeviceProfile:
    """`flops` and `memory_bandwidth` are one core's, as measured on this machine."""
    return DeviceProfile(
        device_type="cpu",
        device_count=core_count,
        flops=flops,
        memory_bandwidth=memory_bandwidth,
        load_bandwidth=memory_bandwidth / 10,
        link_bandwidth=memory_bandwidth / 3,
        link_latency_seconds=2e-5,
        layer_launch_seconds=4e-5,
        max_step_sequences=64,
        max_step_tokens=512,
        runtime_bytes=10 << 20,
    )


def create_cuda_profile(gpu_count: int, dtype: str, gpus: Sequence[GpuInfo] = ()) -> DeviceProfile:
    """Use the measured rates of the slowest of `gpus`. With none, and for the links, assume H100s, eight to a node."""
    nominal_throughput = _NOMINAL_GPU_FLOPS.get(dtype, _NOMINAL_GPU_16_BIT_FLOPS), _NOMINAL_GPU_BANDWIDTH
    flops, memory_bandwidth = min((gpu.throughput for gpu in gpus if gpu.throughput), default=nominal_throughput)
    return DeviceProfile(
        device_type="cuda",
        device_count=gpu_count,
        flops=_SUSTAINED_FLOPS_FRACTION * flops,
        memory_bandwidth=_SUSTAINED_BANDWIDTH_FRACTION * memory_bandwidth,
        load_bandwidth=40e9,
        link_bandwidth=300e9,
        link_latency_seconds=1.5e-5,
        layer_launch_seconds=3e-5,
        max_step_sequences=4096,
        max_step_tokens=8192,
        runtime_bytes=1 << 30,
    )


def adjust_for_external_engine(device: DeviceProfile) -> DeviceProfile:
    """transformers' modules are slower than the native kernels, pad their batches, and allocate as they run."""
    return replace(
        device,
        flops=0.4 * device.flops,
        layer_launch_seconds=20 * device.layer_launch_seconds,
        link_latency_seconds=50 * device.link_latency_seconds,
        max_step_sequences=min(device.max_step_sequences // 2, 256),
        max_step_tokens=2 * device.max_step_tokens,
        runtime_bytes=device.runtime_bytes + (100 << 20),
    )
