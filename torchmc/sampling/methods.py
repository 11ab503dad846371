"""The kernel that a `method` of `sample` stands for."""

import glob

from torchmc import arguments, kernels
from torchmc.kernels import Kernel
from torchmc.models.ising import Ising
from torchmc.sampling.starts import check_start
from torchmc.targets.autograd import Term
from torchmc.targets.target import Target

_NAMED = {
    "nuts": kernels.NUTS,
    "hmc": kernels.HMC,
    "mala": kernels.MALA,
    "random_walk": kernels.RandomWalk,
    "slice": kernels.Slice,
    "elliptical_slice": kernels.EllipticalSlice,
    "swendsen_wang": kernels.SwendsenWang,
}


def kernel_for(method: str | Kernel | None, target: Target) -> Kernel:
    """It is checked to move every variable."""
    problem, space = target.problem, target.space
    if method is None and isinstance(problem, Ising):
        method = kernels.Cycle(kernels.SwendsenWang(), kernels.Gibbs())
    elif method is None:
        method = _by_kind(target)
    elif isinstance(method, type):
        raise TypeError(f"method must be a kernel, not its class: write {method.__name__}()")
    elif not isinstance(method, Kernel):
        if arguments.choice("method", method, [*_NAMED, "gibbs"]) != "gibbs":
            method = _NAMED[method]()
        else:
            method = _by_kind(target) if kernels.Gibbs.unaided(problem, space) else kernels.Slice()
    method.check_moves_all(problem, space)
    return method


def _by_kind(target: Target) -> Kernel:
    """Gibbs where it needs no help, slice sampling for other whole numbers, and else NUTS."""
    space = target.space
    unaided = kernels.Gibbs.unaided(target.problem, space)
    rest = [name for name in space.names if name not in unaided]
    real = [name for name in rest if name not in space.ranges]
    smooth = bool(real) and _has_gradient(target)
    blocks = [
        (kernels.NUTS() if smooth else kernels.RandomWalk(), real),
        (kernels.Slice(), [name for name in rest if name in space.ranges]),
        (kernels.Gibbs(), unaided),
    ]
    if len(blocks := [(kernel, names) for kernel, names in blocks if names]) == 1:
        return blocks[0][0]
    return kernels.Cycle(*(kernel.on(*map(glob.escape, names)) for kernel, names in blocks))


def _has_gradient(target: Target) -> bool:
    start = target.problem.start()[0]
    check_start(target, start, gradient=False)
    target.autograd(Term(0.0, 1.0, True), start[None], target.first_batch(), quietly=True)
    return target.autograd.found_gradient
