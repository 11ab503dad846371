"""Faults of an estimate that its weights do not show."""

import math
from collections.abc import Iterator, Sequence

from torchmc.evidence import modes
from torchmc.evidence.blend import Blend
from torchmc.evidence.fits import Mode
from torchmc.evidence.job import Job
from torchmc.evidence.results import Evidence
from torchmc.sampling.methods import is_network
from torchmc.targets.edges import headroom
from torchmc.targets.path import GeometricPath, Path

_FEW = 0.01
_NEAR_EDGE = 3.0


def hidden_faults(job: Job, path: Path, result: Evidence, known: Sequence[Mode]) -> Iterator[str]:
    is_fitted = isinstance(path, GeometricPath) and isinstance(path.start, Blend)
    if is_fitted and is_network(path.problem):
        yield (
            "A network has many modes that differ by a permutation or a sign, and a fit covers few "
            "of them, so this is too low. Leave method and reference out."
        )
    target, autograd = job.target, job.target.inner.autograd
    space = target.space
    if result.log_evidence == -math.inf or not (known or space.transforms or autograd.failures):
        return
    position = result.weighted.picked(job.most_at_once, offset=0.5).to(space.device)
    if any(modes.is_missed(m, target, position, result.log_evidence, job.stream()) for m in known):
        yield (
            "The particles have missed a mode with a real share of the mass, such as that at init. "
            "Use a reference with more mass near it, or leave method, kernel and steps out."
        )
    if (share := (headroom(space, position) < _NEAR_EDGE).double().mean()) > _FEW:
        yield (
            f"{share:.0%} of the mass is so near a constraint's bound that {space.dtype} barely "
            "tells the two apart, and what lies nearer is left out. Use float64, or a density of "
            "the logarithm or the logit."
        )
    if before := autograd.failures:
        # Steps of the particles' own size, which stay where the mass would be.
        target.evaluate(
            space.nearest(position + (position.flip(0) - position.roll(1, 0)) / 2), False
        )
        if autograd.failures - before > _FEW * len(position):
            yield (
                f"Close to its mass the density raises {autograd.last_error}, which counts as a "
                "density of zero. If that is meant, return -inf there, or use a constraint."
            )
