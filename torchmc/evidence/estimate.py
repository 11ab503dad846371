"""One call, from a target to its evidence."""

from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchmc import arguments, ranks
from torchmc.draws.draws import Draws
from torchmc.draws.given import exact_positions, positions_of, require_enough
from torchmc.evidence import modes
from torchmc.evidence.annealing import Annealing
from torchmc.evidence.bridge import bridged
from torchmc.evidence.fits import Mode, fit_to, laplace
from torchmc.evidence.importance import Importance
from torchmc.evidence.job import FEWEST_PARTICLES, Job
from torchmc.evidence.pilot import explore
from torchmc.evidence.pooling import pooled
from torchmc.evidence.results import Evidence, faulted, reported
from torchmc.evidence.survey import Survey
from torchmc.evidence.verdict import hidden_faults
from torchmc.kernels import Kernel
from torchmc.models.rbm import RBM
from torchmc.sampling.likeness import Likeness
from torchmc.sampling.methods import has_gradient, kernel_for, problem_of
from torchmc.sampling.starts import check_start
from torchmc.targets.chunks import Chunked
from torchmc.targets.field import MarkovField
from torchmc.targets.path import GeometricPath, Path, path_for
from torchmc.targets.posterior import Posterior
from torchmc.targets.problem import Problem
from torchmc.targets.propriety import require_proper
from torchmc.tensors import full_precision

_UNUSED = {
    None: [],
    "ais": [],
    "smc": ["draws"],
    "importance": ["draws", "kernel", "steps"],
    "bridge": ["kernel", "steps"],
}


def estimate_evidence(
    target: Problem | RBM,
    method: str | None = None,
    *,
    reference: Any = None,
    draws: Any = None,
    kernel: str | Kernel | None = None,
    particles: int | None = None,
    steps: int | None = None,
    tolerance: float | None = None,
    seed: int | None = None,
    distributed: bool = True,
    progress: bool = True,
) -> Evidence:
    """log p(data) of a `Posterior`, the log integral of a `Density`, or log Z of an RBM or lattice.

    Args:
        method: "smc", "ais", "importance" or "bridge". By default a pilot run anneals from the
            reference. Importance sampling follows if a fit to its particles is good, and else SMC;
            for an RBM or a lattice, AIS.
        reference: where annealing starts, or the proposal: a distribution or a dict of them by
            name, "prior", "laplace", or `Draws` to fit. By default the prior, or a broad Gaussian
            about `init`. For an RBM, it is data that gives the base rates.
        draws: of the target. Bridge sampling needs them. Given exact ones, AIS runs backwards too.
        kernel: what moves annealed particles: an exact `method` of `sample`. By default HMC.
        particles: how many. By default, enough for the tolerance.
        steps: of annealing. By default, the pilot run decides.
        tolerance: the standard error to reach, however long that takes. Left out, it aims at 0.02
            within a limit on the work.
        seed: fixes the result. None draws one from torch's global generator.
        distributed: under `torch.distributed`, the ranks share out the particles, and each gets
            the one result. False lets one rank work by itself.

    Warns:
        SamplingWarning: if the result is not `reliable`.
    """
    problem = problem_of(target)
    if method is not None:
        arguments.choice("method", method, [name for name in _UNUSED if name])
    given = {"draws": draws, "kernel": kernel, "steps": steps}
    if unused := [name for name in _UNUSED[method] if given[name] is not None]:
        raise ValueError(f"method={method!r} has no use for {' or '.join(unused)}")
    if (method is None and draws is not None) or (method == "bridge" and draws is None):
        raise ValueError("draws go with method='bridge', which needs them, or with method='ais'")
    if particles is not None and tolerance is not None:
        raise ValueError("tolerance decides the number of particles: give one or the other")
    if particles is not None:
        particles = arguments.whole("particles", particles, at_least=FEWEST_PARTICLES)
    steps = None if steps is None else arguments.whole("steps", steps, at_least=1)
    tolerance = None if tolerance is None else arguments.real("tolerance", tolerance, above=0)
    seed = arguments.seed(seed)
    if isinstance(problem, Posterior):
        require_proper(problem.prior, problem.space.device)
    position = None if draws is None else exact_positions(draws, problem.space)
    if method == "bridge" and reference is draws:
        reference = None  # A fit to the very draws that are bridged would bias the result.

    team = ranks.meet(distributed)
    # Bridges that rest on the same draws are not independent.
    sharing = ranks.ALONE if method == "bridge" else team
    bar = tqdm(desc="Evidence", unit="step", disable=not progress or team.rank > 0)
    with bar, team.together(), full_precision(problem.space.device):
        job = Job(Chunked(problem), team.exchange(seed)[0], particles, tolerance, bar, sharing)
        known: list[Mode] = []
        if not isinstance(problem, MarkovField):
            check_start(job.target.inner, problem.start()[0], gradient=False)
        Likeness(job.target.inner, problem.start()[0][None], method, None, {}).require_shared(team)
        if method == "bridge" and position is not None:
            path, position = _bridge_ends(job, reference, require_enough(position, 2))
            result = bridged(Importance(job, path), position)
        elif method == "importance":
            path = _path(job, reference)
            result = Importance(job, path).estimate()
        else:
            moves, path = _kernel(job, kernel), _path(job, reference)
            plain = method is None and kernel is None and steps is None
            with torch.inference_mode():
                result, known = _annealed(job, path, moves, method, steps, position, plain)
        result = faulted(result, *hidden_faults(job, path, result, known))
    return reported(pooled(result, team, independent=sharing is team))


def _annealed(
    job: Job,
    path: Path,
    kernel: Kernel,
    method: str | None,
    steps: int | None,
    exact: Tensor | None,
    may_fit: bool,
) -> tuple[Evidence, list[Mode]]:
    """With the modes that are known, which it should not have missed."""
    space, is_field = job.target.space, isinstance(path.problem, MarkovField)
    method, pilot = method or ("ais" if is_field else "smc"), explore(job, path, kernel)
    annealing = Annealing(job, path, kernel, pilot, method)
    known = modes.at_start(job.target) if modes.can_climb(job.target, kernel.uses_gradient) else []
    if may_fit and not (is_field or space.ranges or space.is_network):
        survey = Survey(job, path, pilot.population, annealing.scouts(), known)
        if result := survey.shortcut():
            return result, []
        known = survey.known
        if detour := survey.detour():
            annealing = Annealing(job, detour, kernel, explore(job, detour, kernel), method)
    result = annealing.estimate(steps)
    if exact is not None and not job.is_interrupted:
        result = annealing.bounded(result, exact.flatten(0, 1))
    return result, known


def _kernel(job: Job, given: str | Kernel | None) -> Kernel:
    kernel = kernel_for(given, job.target.inner, annealed=True)
    if not kernel.exact:
        raise ValueError("annealing needs an exact kernel, which MCLMC and minibatch ones are not")
    if kernel.uses_gradient:
        check_start(job.target.inner, job.target.problem.start()[0], gradient=True)
    return kernel


def _path(job: Job, reference: Any) -> Path:
    target = job.target
    if isinstance(target.problem, MarkovField):
        return path_for(target, reference, job.stream().key())
    if isinstance(reference, Draws):
        position = require_enough(positions_of(reference, target.space))
        reference = fit_to(target, position.flatten(0, 1), has_gradient(target.inner))
    elif isinstance(reference, str) and reference != "prior":
        arguments.choice("reference", reference, ["prior", "laplace"])
        check_start(target.inner, target.problem.start()[0], gradient=True)
        reference = laplace(target)
    return path_for(target, reference, job.stream().key())


def _bridge_ends(job: Job, reference: Any, position: Tensor) -> tuple[Path, Tensor]:
    """By default the first half of each chain is spent on a fit."""
    if reference is not None or isinstance(job.target.problem, MarkovField):
        return _path(job, reference), position
    early, late = position.chunk(2, dim=1)
    fit = fit_to(job.target, early.flatten(0, 1), has_gradient(job.target.inner))
    return GeometricPath(fit, job.target), late
