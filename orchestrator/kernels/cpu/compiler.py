"""JIT decorators for the kernels, and their parallel loop on PyTorch's OpenMP threads."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from orchestrator.kernels.cpu.disk_cache import VerifiedFunctionCache
from orchestrator.utils.cache_directory import get_cache_directory

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()

_TARGET = cpu_target.target_context.codegen().magic_tuple()  # (triple, CPU name, CPU features)
CPU_FEATURES = set(_TARGET[-1].split(","))

# A per-token kernel with fewer tokens runs on one thread, because waking the others costs more than it saves.
# The count is always one or all: any other team size would make OpenMP destroy and recreate its threads.
MIN_PARALLEL_TOKENS = 8

_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# For functions that only other kernels call. numba compiles one specialization per literal argument value, so
# callers wrap constants as `np.int64(0)` or `np.bool_(False)`.
jit_function: Any = numba.njit(no_cpython_wrapper=True, **_JIT_OPTIONS)
jit_inline: Any = numba.njit(no_cpython_wrapper=True, forceinline=True, **_JIT_OPTIONS)


def _get_kernel_cache_directory() -> Path:
    """Return a directory keyed by the target and by every source file that is compiled into a kernel.

    numba invalidates an entry point only when its own file changes, although it inlines code from the others.
    """
    package_directory = Path(__file__).parent
    kernels_directory = package_directory.parent
    source_paths = [
        *sorted(package_directory.glob("*.py")),
        kernels_directory / "interface.py",
        kernels_directory / "quantization_layout.py",
        kernels_directory.parent / "forward_batch.py",
    ]
    sources = b"".join(path.read_bytes() for path in source_paths)
    digest = hashlib.sha256(sources + repr(_TARGET).encode()).hexdigest()
    return get_cache_directory() / f"kernels-{digest[:16]}"


KERNEL_CACHE_DIRECTORY = _get_kernel_cache_directory()
numba.config.CACHE_DIR = str(KERNEL_CACHE_DIRECTORY)


def jit_entry_point(kernel: Callable[..., None]) -> Any:
    """Decorate a kernel that Python calls. It is compiled once per machine and signature, and cached on disk.

    An entry point takes scalars and arrays only, because numba is slow to dispatch on a NamedTuple argument.
    """
    dispatcher = numba.njit(nogil=True, **_JIT_OPTIONS)(kernel)
    dispatcher._cache = VerifiedFunctionCache(kernel, KERNEL_CACHE_DIRECTORY.name)  # as `cache=True` does
    return dispatcher


def bind_openmp() -> bool:
    """Link kernels to PyTorch's OpenMP runtime, so that both use one thread pool. Return False if it has none."""
    library = ctypes.CDLL(torch._C.__file__)
    symbols = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if not all(hasattr(library, symbol) for symbol in symbols):
        return False
    for symbol in symbols:
        llvmlite.binding.add_symbol(symbol, ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value)
    return True


def emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    """Emit a call to the external function or LLVM intrinsic `name`."""
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define_parallel_for(typing_context: Any, thread_main: Any, thread_count: Any, args: Any) -> Any:
    """Call `thread_main(thread_index, thread_count, *args)` on each of `thread_count` threads, and join them."""
    signature = thread_main.get_call_type(typing_context, (types.int64, types.int64, *args), {})

    def emit_trampoline(context: Any, module: Any, args_type: Any) -> Any:
        """Emit the `void(void *args)` function that OpenMP starts on each thread."""
        compiled = thread_main.dispatcher.overloads[signature.args]
        context.add_linking_libs([compiled.library])
        name = f"thread.{compiled.fndesc.mangled_name}"
        trampoline = ir.Function(module, ir.FunctionType(ir.VoidType(), [BYTE_POINTER]), name)
        trampoline.linkage = "internal"
        builder = ir.IRBuilder(trampoline.append_basic_block())
        packed_args = builder.load(builder.bitcast(trampoline.args[0], args_type.as_pointer()))
        thread_index = builder.sext(emit_call(builder, "omp_get_thread_num", INT32), INT64)
        team_size = builder.sext(emit_call(builder, "omp_get_num_threads", INT32), INT64)
        call_args = [thread_index, team_size, *cgutils.unpack_tuple(builder, packed_args)]
        context.call_internal_no_propagate(builder, compiled.fndesc, signature, call_args)
        builder.ret_void()
        return trampoline

    def emit_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        _, requested_count, packed_args = values
        trampoline = builder.bitcast(emit_trampoline(context, builder.module, packed_args.type), BYTE_POINTER)
        args_pointer = builder.bitcast(cgutils.alloca_once_value(builder, packed_args), BYTE_POINTER)
        team_size = builder.trunc(requested_count, INT32)
        emit_call(builder, "GOMP_parallel", ir.VoidType(), trampoline, args_pointer, team_size, INT32(0))

    return types.none(thread_main, types.int64, args), emit_code


parallel_for: Any = intrinsic(prefer_literal=False)(_define_parallel_for)


@jit_inline
def get_thread_range(thread_index: int, thread_count: int, item_count: int) -> tuple[int, int]:
    """Return the (start, stop) of a thread's items, when `item_count` items are split evenly."""
    return item_count * thread_index // thread_count, item_count * (thread_index + 1) // thread_count
