"""Watches an exact optimizer's transitions, and reports each kind of fault once."""

import torch
from torch import Tensor

from torchmc.diagnostics.health import Remedies, transition_faults
from torchmc.dynamics.point import Point

_WINDOW = 50
_ROUNDING = 0.2
"""The typical error of a rounded number, over the number and its dtype's eps."""
_ROUGHEST = 0.2
"""Where rounding the weights changes the log density by more nats, few proposals pass the test."""


class Monitor:
    def __init__(self) -> None:
        self._recent: list[dict[str, Tensor]] = []
        self._reported: set[str] = set()

    def observe(
        self,
        stats: dict[str, Tensor],
        point: Point,
        dtype: torch.dtype,
        given_lr: float | None,
        last_error: str | None,
    ) -> list[str]:
        """The new faults, at the end of a window. `given_lr` is None if it was tuned.

        `dtype` is the coarsest that the model computes in.
        """
        sensitivity = (point.gradient * point.position).norm(dim=1)
        self._recent.append(stats | {"sensitivity": sensitivity})
        if len(self._recent) < _WINDOW:
            return []
        tables = {n: torch.stack([s[n] for s in self._recent], dim=1) for n in self._recent[0]}
        self._recent = []
        remedies = Remedies("Raise target_acceptance or warmup.", "Use a longer warmup.")
        if given_lr is not None:
            tune = "or leave lr out, to have it tuned"
            remedies = Remedies(*(f"Try lr={given_lr * by:.2g}, {tune}." for by in (1 / 4, 16)))
        faults = _rounding_faults(tables.pop("sensitivity"), dtype)
        faults |= transition_faults(tables, remedies, last_error)
        new = [message for kind, message in faults.items() if kind not in self._reported]
        self._reported.update(faults)
        return new


def _rounding_faults(sensitivity: Tensor, dtype: torch.dtype) -> dict[str, str]:
    rounding = _ROUNDING * torch.finfo(dtype).eps * sensitivity.median().item()
    if dtype.itemsize > 2 or rounding <= _ROUGHEST:
        return {}
    return {
        "rounding": f"The model computes in {dtype}, whose rounding of the weights changes the log "
        f"density by about {rounding:.2g}, so the chain may be trapped, and its draws too narrow."
        " Run the model in float32, with no autocast."
    }
