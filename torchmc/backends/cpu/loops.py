"""Ways to call a numba function that numba itself does not offer."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INTERLEAVE = 4


def caller(typing: Any, function: Any, argument_types: Sequence[Any]) -> Callable[..., None]:
    """Compile `function`, and return what emits a call to it. It must not raise."""
    signature = function.get_call_type(typing, tuple(argument_types), {})
    compiled = function.dispatcher.overloads[signature.args]

    def emit(context: Any, builder: Any, values: Sequence[Any]) -> None:
        context.add_linking_libs([compiled.library])
        context.call_internal_no_propagate(builder, compiled.fndesc, signature, values)

    return emit


@intrinsic
def interleaved(typing: Any, count: Any, function: Any, arguments: Any) -> Any:
    """Call `function(i, *arguments)` for each i below `count`, working on four vectors at once.

    LLVM would take a long loop body a vector at a time, and wait on each dependent instruction.
    """
    emit = caller(typing, function, (types.intp, *arguments))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with cgutils.for_range(builder, values[0]) as loop:
            emit(context, builder, [loop.index, *cgutils.unpack_tuple(builder, values[2])])
            latch = builder.block
        module = builder.module
        hint = module.add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(_INTERLEAVE)])
        identity = module.add_metadata([latch.name, hint])
        identity.operands = (identity, hint)  # LLVM knows a loop's hints by this self-reference.
        latch.terminator.set_metadata("llvm.loop", identity)
        return context.get_dummy_value()

    return types.none(types.intp, function, arguments), generate
