"""Compiles the Triton kernels for sm_90. It runs apart from the tests, which interpret them."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchmc.backends.cuda import kernels

OPTIONAL = {"master", "velocity", "scale", "center", "precision"}
CASES = [
    (tl.float32, "*fp32", set()),
    (tl.float32, "*fp32", {"velocity"}),
    (tl.float64, "*fp64", OPTIONAL - {"master"}),
    (tl.bfloat16, "*fp32", OPTIONAL),
    (tl.float16, "*fp32", {"master"}),
]


def build(kernel, pointers, constants):
    types = {p.name: p.annotation_type or "*i64" for p in kernel.params}
    types |= pointers | dict.fromkeys(constants, "constexpr")
    source = ASTSource(
        kernel,
        {name: types[name] for name in kernel.arg_names},
        {name: constants[name] for name in kernel.arg_names if name in constants},
    )
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8})
    print(compiled.name, compiled.metadata.target.arch, len(compiled.asm["cubin"]))


if __name__ == "__main__":
    for dtype, real, present in CASES:
        constants = dict.fromkeys(OPTIONAL - present)
        constants |= {"gradient_dtype": dtype, "weight_dtype": dtype}
        for kernel in (kernels.check, kernels.update):
            build(kernel, {"sums": real, "friction": real}, constants)
    for real in ("*fp32", "*fp64"):
        build(kernels.switch, {"logits": real}, {})
