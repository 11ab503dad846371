"""An RBM with 500 hidden units on MNIST: its filters, its digits, and digits that it completes."""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchmc
from experiments.datasets import mnist

_COLUMNS = 20


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("mnist_rbm.png"))
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args(argv)
    train, test = (torch.tensor(mnist(part)[0]).flatten(1) for part in ("train", "test"))

    torch.manual_seed(0)
    start = time.perf_counter()
    rbm = torchmc.RBM(784, 500, device=options.device).fit(train, epochs=options.epochs)
    print(f"Trained in {time.perf_counter() - start:.0f} s.")
    score = rbm.pseudo_likelihood(test[:1000].round()).mean()
    print(f"Pseudo-likelihood of 1000 test images: {score:.1f} nats each.")

    known = torch.arange(784) < 784 // 2
    halves = test[:_COLUMNS].where(known, 0.5)
    filters = rbm.weight.detach()[: 2 * _COLUMNS]
    panels = {
        "Generated: the mean image after 1000 sweeps": rbm.generate(5 * _COLUMNS, mean=True),
        "Top halves of test images": halves,
        "Completed": rbm.gibbs(halves * known, 300, clamp=known, mean=True),
        "Filters": 0.5 + filters / (2 * filters.abs().amax(1, keepdim=True)),
    }
    _draw(panels).savefig(options.out, dpi=90)


def _draw(panels: dict[str, Tensor]) -> Figure:
    figure = Figure((10, 5.8), layout="constrained")
    rows = figure.subplots(len(panels), height_ratios=[len(images) for images in panels.values()])
    for axes, (title, images) in zip(rows, panels.items(), strict=True):
        grid = images.cpu().view(-1, _COLUMNS, 28, 28).transpose(1, 2).reshape(-1, _COLUMNS * 28)
        axes.imshow(grid.numpy(), cmap="gray_r", vmin=0, vmax=1)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_axis_off()
    return figure


if __name__ == "__main__":
    main()
