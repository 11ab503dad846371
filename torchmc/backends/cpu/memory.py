"""Reading and writing torch's memory from numba, which has no half precision types.

A dtype is passed to a kernel as an empty array, its tag. The two half precision formats travel
as 16-bit integers, unsigned for bfloat16 and signed for float16, and are widened to float32.
"""

import functools
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TAGS = {
    torch.float64: np.empty(0, np.float64),
    torch.float32: np.empty(0, np.float32),
    torch.bfloat16: np.empty(0, np.uint16),
    torch.float16: np.empty(0, np.int16),
}

_CACHE_LINE = 64
_SHORT, _WORD = ir.IntType(16), ir.IntType(32)


@intrinsic
def pointer(_: Any, addresses: Any, index: Any, offset: Any, tag: Any) -> Any:
    """A pointer `offset` elements past `addresses[index]`, or None if `addresses` is None."""
    if addresses is types.none:
        return types.none(addresses, index, offset, tag), lambda c, *_: c.get_dummy_value()
    result = types.CPointer(tag.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table = context.make_array(addresses)(context, builder, arguments[0]).data
        address = builder.load(builder.gep(table, [arguments[1]]))
        start = builder.inttoptr(address, context.get_value_type(result))
        return builder.gep(start, [arguments[2]])

    return result(addresses, types.intp, types.intp, tag), generate


@intrinsic
def scratch(_: Any, tag: Any, count: Any) -> Any:
    """A pointer to `count` zeros on the stack, at the start of a cache line."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = context.get_data_type(tag.dtype)
        with builder.goto_entry_block():
            block = builder.alloca(element, count.literal_value)
        block.align = _CACHE_LINE
        size = cgutils.intp_t(count.literal_value * tag.dtype.bitwidth // 8)
        cgutils.memset(builder, block, size, 0)
        return block

    literal = isinstance(count, types.Literal)
    return (types.CPointer(tag.dtype)(tag, count), generate) if literal else None


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    """The number that a stored element stands for."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (bits,) = arguments
        if stored == types.uint16:
            return builder.bitcast(
                builder.shl(builder.zext(bits, _WORD), _WORD(16)), ir.FloatType()
            )
        if stored == types.int16:
            return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())
        return bits

    return (stored if isinstance(stored, types.Float) else types.float32)(stored), generate


@intrinsic
def narrow(_: Any, value: Any, destination: Any) -> Any:
    """`value` as an element of what `destination` points to, rounded to nearest, ties to even."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if destination.dtype == types.uint16:
            bits = builder.bitcast(arguments[0], _WORD)
            odd = builder.and_(builder.lshr(bits, _WORD(16)), _WORD(1))
            rounded = builder.add(bits, builder.add(odd, _WORD(0x7FFF)))
            return builder.trunc(builder.lshr(rounded, _WORD(16)), _SHORT)
        if destination.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), _SHORT)
        return arguments[0]

    return destination.dtype(value, destination), generate


@intrinsic
def prefetch(_: Any, sources: Any, count: Any) -> Any:
    """Start to claim `count` elements at each pointer for this core's cache. It never faults.

    Asking as for a write also takes the lines from the core whose matrix product last used them.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _WORD, _WORD, _WORD])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        to_write, to_keep, as_data = _WORD(1), _WORD(3), _WORD(1)
        for source, value in zip(sources, cgutils.unpack_tuple(builder, arguments[0]), strict=True):
            size = 0 if source is types.none else count.literal_value * source.dtype.bitwidth // 8
            for offset in range(0, size, _CACHE_LINE):
                line = builder.gep(builder.bitcast(value, cgutils.voidptr_t), [_WORD(offset)])
                builder.call(function, [line, to_write, to_keep, as_data])
        return context.get_dummy_value()

    return (types.none(sources, count), generate) if isinstance(count, types.Literal) else None


@intrinsic
def start_of(_: Any, array: Any) -> Any:
    """A pointer to an array's first element."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def ahead(_: Any, source: Any, offset: Any) -> Any:
    """A pointer `offset` elements further on."""
    return source(source, types.intp), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@intrinsic
def add_vectors(_: Any, into: Any, sources: Any, count: Any) -> Any:
    """Write the sum of `count` elements at each source, as one wide instruction a source."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(context.get_data_type(into.dtype), count.literal_value).as_pointer()
        first, *rest = (
            builder.load(builder.bitcast(source, kind), align=1)
            for source in cgutils.unpack_tuple(builder, arguments[1])
        )
        total = functools.reduce(builder.fadd, rest, first)
        builder.store(total, builder.bitcast(arguments[0], kind), align=1)
        return context.get_dummy_value()

    literal = isinstance(count, types.Literal)
    return (types.none(into, sources, count), generate) if literal else None
