"""The demo's figure: calibration, and uncertainty as the digits are rotated."""

from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from torchmc import diagnostics

COLOURS = {"Posterior": "#0072B2", "Tuned SGD": "#D55E00"}


class Curves(NamedTuple):
    """Each tensor but `labels` has the angles along its first dimension."""

    angles: list[int]
    images: Tensor
    labels: Tensor
    probs: dict[str, Tensor]
    model_uncertainty: Tensor


def save_figure(curves: Curves, temperature: float, path: Path) -> None:
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1, 1.4])
    _reliability(left, curves)
    _uncertainty(right, curves)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(
            frameon=False, fontsize=9, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15)
        )
    figure.suptitle(f"A 64-100-10 network on 500 test digits: SGHMC at temperature {temperature:g}")
    figure.savefig(path, dpi=120)


def _reliability(axes: Axes, curves: Curves) -> None:
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=1)
    for name, probs in curves.probs.items():
        for angle, style in [(0, "o-"), (30, "s--")]:
            bins = diagnostics.reliability(probs[curves.angles.index(angle)], curves.labels, 5)
            shown = bins.examples >= 5
            axes.plot(
                *(bins.confidence[shown], bins.accuracy[shown], style),
                color=COLOURS[name],
                markerfacecolor="white" if angle else None,
                label=f"{name}, turned {angle}°" if angle else f"{name}, upright",
            )
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="Confidence", ylabel="Accuracy")
    axes.set_title("Reliability (bins of 5 digits or more)", fontsize=10)


def _uncertainty(axes: Axes, curves: Curves) -> None:
    for name, probs in curves.probs.items():
        entropy = torch.special.entr(probs).sum(-1).mean(-1)
        axes.plot(curves.angles, entropy, color=COLOURS[name], label=name)
    axes.fill_between(
        curves.angles,
        curves.model_uncertainty.mean(-1),
        color=COLOURS["Posterior"],
        alpha=0.15,
        linewidth=0,
        label="Posterior: the part due to unknown weights",
    )
    axes.set(xlim=(-10, 190), ylim=(0, None), xticks=curves.angles[::3])
    axes.set(xlabel="Rotation (degrees)", ylabel="Mean predictive entropy (nats)")
    for angle, image in zip(curves.angles[::3], curves.images[::3], strict=True):
        inset = axes.inset_axes((angle - 8, 1.01, 16, 0.11), transform=axes.get_xaxis_transform())
        inset.imshow(image.numpy(), cmap="gray_r", vmin=0, vmax=1)
        inset.set_axis_off()
