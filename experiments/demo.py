"""Sample a small network's posterior on scikit-learn's digits, beside the same net under SGD."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import ndimage
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributions import Normal
from tqdm import tqdm

import torchmc
from experiments.demo_figure import Curves, save_figure
from torchmc import diagnostics

SGD_BATCH = 64
SAMPLER_BATCH = 650
"""Smaller batches would heat the chain, unless `lr` were too small to explore in a minute."""
TEMPERATURE = 1.0
ANGLES = list(range(0, 181, 10))
SGD_GRID = list(itertools.product([0.03, 0.1, 0.3], [1e-4, 1e-3, 1e-2]))


class Data(NamedTuple):
    x: Tensor
    y: Tensor


def load() -> tuple[Data, Data]:
    """1,297 training and 500 test images, with pixels in [0, 1]."""
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(images / 16).float()[order], torch.tensor(labels)[order]
    return Data(x[500:], y[500:]), Data(x[:500], y[:500])


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))


def minibatches(data: Data, batch: int, steps: int) -> Iterator[Data]:
    epochs = (torch.randperm(len(data.x)).split(batch) for _ in itertools.count())
    for rows in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        yield Data(data.x[rows], data.y[rows])


def sample(train: Data, steps: int) -> torchmc.Draws:
    model = network()
    sampler = torchmc.SGHMC(
        model, lr=0.02, num_data=len(train.x), prior=Normal(0.0, 1.0), temperature=TEMPERATURE
    )
    draws = torchmc.record(model, sampler, burn_in=max(3000, steps // 5), thin=max(1, steps // 500))
    for x, y in tqdm(minibatches(train, SAMPLER_BATCH, steps), "Sampling", total=steps):
        sampler.zero_grad()
        F.cross_entropy(model(x), y).backward()
        sampler.step()
    print(
        f"{len(draws)} draws by SGHMC at temperature {TEMPERATURE:g} under a N(0, 1) prior; "
        f"minibatch noise heated the hottest tensor {sampler.heating:.2f} times."
    )
    return draws


def optimise(train: Data, steps: int, lr: float, weight_decay: float) -> nn.Module:
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=weight_decay)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for x, y in minibatches(train, SGD_BATCH, steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    return model.requires_grad_(False)


def tuned_sgd(train: Data, steps: int) -> nn.Module:
    """Pick settings by log-likelihood on 300 held-out training images, then train on all."""
    rest, held_out = Data(train.x[300:], train.y[300:]), Data(train.x[:300], train.y[:300])
    losses = {
        setting: F.cross_entropy(optimise(rest, steps, *setting)(held_out.x), held_out.y).item()
        for setting in tqdm(SGD_GRID, "Tuning SGD")
    }
    _, (lr, weight_decay) = min((loss, key) for key, loss in losses.items() if loss < torch.inf)
    print(f"SGD with momentum and cosine decay: lr {lr:g}, weight decay {weight_decay:g}.")
    return optimise(train, steps, lr, weight_decay)


def rotated(x: Tensor, degrees: float) -> Tensor:
    images = ndimage.rotate(
        x.view(-1, 8, 8), degrees, axes=(1, 2), reshape=False, order=1, mode="grid-constant"
    )
    return torch.from_numpy(images).flatten(1)


def report(methods: dict[str, Callable[[Tensor], Tensor]], test: Data) -> None:
    """Print each method's scores. A method maps images to class probabilities."""
    print(f"\n{'':26}accuracy  log-likelihood  calibration error  Brier score")
    for title, x in [("upright", test.x), ("turned 30°", rotated(test.x, 30))]:
        for name, method in methods.items():
            probs = method(x)
            print(
                f"{f'{name}, {title}':26}{diagnostics.accuracy(probs, test.y):8.3f}"
                f"{-F.nll_loss(probs.log(), test.y):16.3f}"
                f"{diagnostics.calibration_error(probs, test.y):19.3f}"
                f"{diagnostics.brier_score(probs, test.y):13.3f}"
            )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the steps")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the figure")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)
    train, test = load()

    shortening = 10 if options.quick else 1
    draws = sample(train, 40_000 // shortening)
    point = tuned_sgd(train, 6_000 // shortening)

    likelihood = torchmc.likelihoods.Categorical()
    methods = {
        "Posterior": lambda x: draws.predictive(x, likelihood).probs,
        "Tuned SGD": lambda x: point(x).double().softmax(-1),
    }
    report(methods, test)
    turned = torch.stack([rotated(test.x, angle) for angle in ANGLES])
    predictive = draws.predictive(turned, likelihood)
    curves = Curves(
        angles=ANGLES,
        images=turned[:, int((test.y == 4).nonzero()[0])].view(-1, 8, 8),
        labels=test.y,
        probs={"Posterior": predictive.probs, "Tuned SGD": methods["Tuned SGD"](turned)},
        model_uncertainty=predictive.uncertainty.model,
    )
    path = options.out / "demo.png"
    save_figure(curves, TEMPERATURE, path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    main()
