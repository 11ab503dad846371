"""Runs a numba function on torch's own OpenMP threads.

After each torch operation those threads spin, waiting for the next. A second pool would have to
fight them for the cores, and measures slower than no threads at all; they themselves start in a
microsecond. numba's `parallel=True` is no way to reach them, as it aborts a forked process.
"""

import ctypes
import os
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchmc.backends.cpu.loops import caller

_torch = ctypes.CDLL(torch._C.__file__)
_NAMES = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")

RUNTIME = np.array(
    [ctypes.cast(getattr(_torch, name, 0), ctypes.c_void_p).value or 0 for name in _NAMES]
)
"""The addresses of those functions in whichever OpenMP library torch has loaded."""

_THREADED_SIZE = 1 << 14
"""Fewer elements than this are quicker on one thread."""
_usable = bool(RUNTIME.all())


def size(elements: int) -> int:
    """torch's thread count; 1 if torch has no OpenMP, or after a fork, which its threads miss."""
    return torch.get_num_threads() if _usable and elements >= _THREADED_SIZE else 1


def _disband() -> None:
    global _usable
    _usable = False


if _usable:
    os.register_at_fork(after_in_child=_disband)


@intrinsic
def run(typing: Any, runtime: Any, threads: Any, function: Any, arguments: Any) -> Any:
    """Call `function(thread, threads, *arguments)` on each thread, and wait for them all."""
    emit = caller(typing, function, (types.intp, types.intp, *arguments))
    word, address = ir.IntType(32), cgutils.voidptr_t
    task_type = ir.FunctionType(ir.VoidType(), [address])
    launch_type = ir.FunctionType(ir.VoidType(), [task_type.as_pointer(), address, word, word])

    def call(builder: Any, table: Any, index: int, kind: Any, *values: Any) -> Any:
        entry = builder.load(builder.gep(table, [word(index)]))
        return builder.call(builder.inttoptr(entry, kind.as_pointer()), values)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table = context.make_array(runtime)(context, builder, values[0]).data
        shared = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [table, values[3]])
        )
        # task(shared) is the C function that OpenMP calls on each thread.
        task = ir.Function(builder.module, task_type, builder.module.get_unique_name("task"))
        task.linkage = "internal"
        body = ir.IRBuilder(task.append_basic_block())
        own_table, own = cgutils.unpack_tuple(
            body, body.load(body.bitcast(task.args[0], shared.type))
        )
        place = [
            body.sext(call(body, own_table, index, ir.FunctionType(word, [])), cgutils.intp_t)
            for index in (1, 2)
        ]
        emit(context, body, [*place, *cgutils.unpack_tuple(body, own)])
        body.ret_void()

        count = builder.trunc(values[1], word)
        call(builder, table, 0, launch_type, task, builder.bitcast(shared, address), count, word(0))
        return context.get_dummy_value()

    return types.none(runtime, types.intp, function, arguments), generate
