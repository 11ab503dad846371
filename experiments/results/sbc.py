"""Simulation-based calibration of `sample` on a small network (Talts et al. 2018).

Weights and a noise are drawn from the prior, and data from them. If the draws are from the
posterior, the true value of any quantity has a uniform rank among them. Beside that runs a control
that counts each row twice, to show that the check can fail.
"""

import warnings

import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor, nn
from torch.distributions import LogNormal, Normal
from tqdm import tqdm

import torchmc
from experiments import tables

QUANTITIES = ["output inside", "output outside", "noise", "squared weights", "log-likelihood"]
_WEIGHTS, _NOISE = Normal(0.0, 1.0), LogNormal(-1.0, 0.3)
_ROWS, _HIDDEN = 12, 3
_PROBES = torch.tensor([[0.5, -0.5], [3.0, 3.0]])
_RANKS, _BINS = 40, 10


def ranks(seed: int, device: torch.device, copies: int) -> Tensor:
    """Of each quantity, for one data set. The sampler sees `copies` of each row."""
    torch.manual_seed(seed)
    truth, model = _network(device), _network(device)
    weights = _WEIGHTS.sample([sum(p.numel() for p in truth.parameters())]).to(device)
    nn.utils.vector_to_parameters(weights, truth.parameters())
    x, noise = torch.randn(_ROWS, 2).to(device), _NOISE.sample().to(device)
    inputs = torch.cat([_PROBES.to(device), x])
    outputs = truth(inputs).detach()
    y = Normal(outputs[len(_PROBES) :], noise).sample()

    data, likelihood = (
        (x.repeat(copies, 1), y.repeat(copies, 1)),
        torchmc.likelihoods.Gaussian(_NOISE),
    )
    posterior = torchmc.Posterior(model, data, likelihood=likelihood, prior=_WEIGHTS)
    # The summary finds so few draws too few.
    with warnings.catch_warnings(action="ignore", category=torchmc.SamplingWarning):
        draws = torchmc.sample(posterior, draws=10, thin=20, progress=False)
    sampled = torch.cat([draws[name].flatten(2) for name, _ in model.named_parameters()], 2)
    found = _quantities(draws.outputs(inputs), draws["noise_std"], sampled, y).flatten(0, 1)
    return (found[: _RANKS - 1] < _quantities(outputs, noise, weights, y)).sum(0)


def _network(device: torch.device) -> nn.Module:
    return nn.Sequential(nn.Linear(2, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 1)).to(device)


def _quantities(outputs: Tensor, noise: Tensor, weights: Tensor, y: Tensor) -> Tensor:
    """None of them changes when the hidden units are permuted."""
    probes, fitted = outputs.cpu().squeeze(-1).split([len(_PROBES), _ROWS], -1)
    noise = noise.cpu()
    fit = Normal(fitted, noise.unsqueeze(-1)).log_prob(y.cpu().squeeze(-1)).sum(-1)
    return torch.stack([*probes.unbind(-1), noise, weights.cpu().square().sum(-1), fit], -1)


def histograms(trials: int, seed: int, device: torch.device, copies: int = 1) -> Tensor:
    """[quantities, bins]."""
    seeds = torch.randint(2**31, (trials,), generator=torch.Generator().manual_seed(seed))
    found = torch.stack([ranks(own, device, copies) for own in tqdm(seeds.tolist())])
    return torch.stack([each.bincount(minlength=_BINS) for each in found.T * _BINS // _RANKS])


def run(quick: bool, seed: int, device: torch.device) -> dict[str, Figure]:
    trials = 12 if quick else 400
    counts = {
        "sample": histograms(trials, seed, device),
        "Control: each row twice": histograms(trials // 4, seed, device, copies=2),
    }
    tables.heading("The p-value of a χ² test of uniform ranks", ["", "data sets", *QUANTITIES])
    figure = Figure((11, 4))
    for axes, (name, table) in zip(
        figure.subplots(2, len(QUANTITIES)), counts.items(), strict=True
    ):
        total = int(table[0].sum())
        tables.row([name, str(total), *stats.chisquare(table, axis=1).pvalue])
        low, high = stats.binom(total, 1 / _BINS).interval(0.99)
        for panel, quantity, heights in zip(axes, QUANTITIES, table, strict=True):
            panel.axhspan(low, high, color="0.88")
            panel.stairs(heights, range(0, _RANKS + 1, _RANKS // _BINS), linewidth=2)
            panel.set(title=quantity, xlim=(0, _RANKS), ylim=(0, 1.1 * max(high, table.max())))
        axes[0].set_ylabel(name.replace(": ", ":\n"))
    figure.supxlabel(
        f"Rank of the truth among {_RANKS - 1} draws. Grey holds 99% of uniform counts.", size=10
    )
    return {"sbc": figure}
