"""Watches an exact optimizer's transitions, and reports each kind of fault once."""

import torch
from torch import Tensor

from torchmc.diagnostics.health import Remedies, transition_faults

_WINDOW = 50


class Monitor:
    def __init__(self) -> None:
        self._recent: list[dict[str, Tensor]] = []
        self._reported: set[str] = set()

    def observe(
        self, stats: dict[str, Tensor], given_lr: float | None, last_error: str | None
    ) -> list[str]:
        """The new faults, at the end of a window. `given_lr` is None if it was tuned."""
        self._recent.append(stats)
        if len(self._recent) < _WINDOW:
            return []
        tables = {name: torch.stack([s[name] for s in self._recent], dim=1) for name in stats}
        self._recent = []
        remedies = Remedies("Raise target_acceptance or warmup.", "Use a longer warmup.")
        if given_lr is not None:
            tune = "or leave lr out, to have it tuned"
            remedies = Remedies(*(f"Try lr={given_lr * by:.2g}, {tune}." for by in (1 / 4, 16)))
        faults = transition_faults(tables, remedies, last_error)
        new = [message for kind, message in faults.items() if kind not in self._reported]
        self._reported.update(faults)
        return new
