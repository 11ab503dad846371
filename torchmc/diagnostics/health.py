"""What is wrong with a run, in words, each with its figure and a remedy."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from torchmc.diagnostics.columns import FEWEST_DRAWS
from torchmc.diagnostics.convergence import bfmi

RHAT_LIMIT, GROSS_RHAT = 1.01, 1.05
ESS_PER_CHAIN, ESS_IN_ALL = 100, 400
"""Either is enough."""

_LOW_ACCEPTANCE, _HIGH_ACCEPTANCE = 0.08, 0.997
_CUT_SHORT_SHARE = 0.1
_LOW_BFMI, _BFMI_DRAWS = 0.3, 100
_FEWEST_ROUND_TRIPS = 20


class Remedies(NamedTuple):
    """How the user gets a smaller step, and a larger one."""

    smaller_step: str
    larger_step: str


def transition_faults(
    stats: Mapping[str, Tensor], remedies: Remedies, last_error: str | None
) -> dict[str, str]:
    """By kind, from a kernel's statistics, each [chains, draws]."""
    faults = _acceptance_faults(stats, remedies) | _trajectory_faults(stats, remedies, last_error)
    faults |= _tempering_faults(stats)
    has_energies = "energy" in stats and stats["energy"].shape[1] >= _BFMI_DRAWS
    if has_energies and (lowest := bfmi(stats["energy"]).min().item()) < _LOW_BFMI:
        faults["energy"] = (
            f"E-BFMI is {lowest:.2f}, below {_LOW_BFMI}, so the tails are explored slowly. "
            "Reparameterise the scales, or use a lighter-tailed prior."
        )
    # One member of a cycle may rightly accept always, or seldom, as a jump between modes does.
    members: dict[str, dict[str, Tensor]] = {}
    for name, table in stats.items():
        member, _, statistic = name.rpartition(".")
        if member:
            members.setdefault(member, {})[statistic] = table
    for member, own in members.items():
        found = _trajectory_faults(own, remedies, last_error)
        faults |= {f"{member}.{kind}": f"Kernel {member}: {text}" for kind, text in found.items()}
    return faults


def _acceptance_faults(stats: Mapping[str, Tensor], remedies: Remedies) -> dict[str, str]:
    if "acceptance" not in stats:
        return {}
    if (lowest := stats["acceptance"].mean(1).min().item()) < _LOW_ACCEPTANCE:
        return {
            "low acceptance": f"The acceptance is as low as {lowest:.2g}, so the step is too large "
            f"and the chain is all but stuck. {remedies.smaller_step}"
        }
    if lowest > _HIGH_ACCEPTANCE and not stats.keys() & {"depth", "energy_error"}:
        return {
            "high acceptance": f"The acceptance is {lowest:.4f}, so the step is far too small. "
            f"{remedies.larger_step}"
        }
    return {}


def _trajectory_faults(
    stats: Mapping[str, Tensor], remedies: Remedies, last_error: str | None
) -> dict[str, str]:
    faults = {}
    # A random walk that steps outside the support has lost nothing but the step.
    if stats.keys() >= {"steps", "divergent"} and (divergent := stats["divergent"]).any():
        faults["divergences"] = (
            f"{int(divergent.sum())} of {divergent.numel()} transitions diverged, so a narrow part "
            f"of the target may be missing. {remedies.smaller_step} A bounded value needs its "
            "constraint, and a funnel its non-centred form."
        ) + (f" The last error in the density was {last_error}" if last_error else "")
    if "cut_short" in stats and (share := stats["cut_short"].double().mean()) > _CUT_SHORT_SHARE:
        faults["depth"] = (
            f"{share:.0%} of the trajectories reached max_depth before turning, so the chain moves "
            f"slowly. Raise max_depth. {remedies.larger_step}"
        )
    return faults


def _tempering_faults(stats: Mapping[str, Tensor]) -> dict[str, str]:
    if "round_trips" not in stats or (trips := stats["round_trips"].sum()) >= _FEWEST_ROUND_TRIPS:
        return {}
    barrier = stats["barrier"].mean().item()
    return {
        "round trips": f"The replicas made {trips} round trips of the ladder, fewer than "
        f"{_FEWEST_ROUND_TRIPS}, so modes may be missing or wrongly weighted. The swaps' rejection "
        f"rates add up to {barrier:.1f}: use at least rungs={2 + round(2.5 * barrier)}, and raise "
        "draws or thin."
    }


def mixing_faults(judged: Mapping[str, tuple[float, float]], chains: int, draws: int) -> list[str]:
    """From the worst R-hat and the least ESS of each named quantity."""
    if draws < FEWEST_DRAWS:
        return [f"{draws} draws a chain are too few to judge: make more."]
    if broken := [name for name, (rhat, _) in judged.items() if rhat != rhat]:
        return [f"There are NaN or infinite values in {', '.join(broken)}."]
    if stuck := [name for name, (_, ess) in judged.items() if ess == 0]:
        return [f"A chain never moved in {', '.join(stuck)}: use a smaller step."]
    faults = []
    name = max(judged, key=lambda name: judged[name][0])
    if (rhat := judged[name][0]) > RHAT_LIMIT:
        faults.append(
            f"R-hat is {rhat:.3f} for {name}, above {RHAT_LIMIT}: the chains disagree. Raise draws "
            "or thin; if it stays high, the target has several modes."
        )
    name = min(judged, key=lambda name: judged[name][1])
    if (ess := judged[name][1]) < (needed := min(ESS_IN_ALL, ESS_PER_CHAIN * chains)):
        faults.append(
            f"The effective sample size is {ess:.0f} for {name}, below {needed}. Raise draws or "
            f"thin about {needed / ess:.1f} times or more."
        )
    return faults


def check_is_due(step: int, longest_gap: int) -> bool:
    """At steps 0, 1, 2, 4, …, and never more than that gap apart."""
    return step & (step - 1) == 0 or step % longest_gap == 0
