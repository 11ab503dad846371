"""Run one experiment, or with no name, list them."""

import argparse
from importlib import import_module
from pathlib import Path

import matplotlib.style
import torch

from experiments import gallery, results

_MODULES = {
    name: f"{group.__name__}.{name}" for group in (gallery, results) for name in group.NAMES
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    parser.add_argument("name", nargs="?", choices=_MODULES, metavar="NAME")
    parser.add_argument("--quick", action="store_true", help="a smaller run, of under 30 seconds")
    parser.add_argument("--out", type=Path, default="out", metavar="DIR", help="default: out")
    parser.add_argument("--seed", type=_seed, default=0, metavar="S", help="default: 0")
    parser.add_argument("--device", type=_device, default="cpu", metavar="D", help="default: cpu")
    options = parser.parse_args(argv)
    if options.name is None:
        for name, module in _MODULES.items():
            about = import_module(module).__doc__ or ""
            print(f"{name:18}{about.splitlines()[0]}")
        return
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    experiment = import_module(_MODULES[options.name])
    torch.manual_seed(options.seed)
    with matplotlib.style.context(Path(gallery.__file__).with_name("figures.mplstyle")):
        try:
            figures = experiment.run(options.quick, options.seed, options.device)
        except FileNotFoundError as error:
            parser.error(str(error))
        print()
        for name, figure in figures.items():
            figure.savefig(path := options.out / f"{name}.png")
            print(f"Saved {path}")


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"must be a whole number below 2**32, got {text!r}")
    return int(text)


def _device(text: str) -> torch.device:
    try:
        torch.zeros((), device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {reason}") from None
    return torch.device(text)


if __name__ == "__main__":
    main()
