"""Time torchmc beside its peers."""

import argparse
import importlib

import torch

from experiments.benchmarks import outputs
from experiments.benchmarks.models import MLPS, WORKLOADS
from experiments.benchmarks.tasks import UCI_SETS
from experiments.posteriordb import MODELS

PARTS = [
    "minibatch",
    "stacks",
    "gradient",
    "diagnostics",
    "gibbs",
    "evidence",
    "toolbox",
    "whole_run",
    "chain",
    "outputs",
    "uci",
    "width",
]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--posteriors", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--draws", type=int, default=1000, help="and as many steps of warm-up")
    parser.add_argument(
        "--warm",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="repeat torchmc's whole runs with the caches that the first left",
    )
    add = parser.add_argument_group("whole_run").add_argument
    add("--pyro", action=argparse.BooleanOptionalAction, default=True, help="it takes an hour")
    add = parser.add_argument_group("chain").add_argument
    add("--network", choices=MLPS, default="mlp-478k")
    add("--steps", type=int, default=1000, help="of the chain, for its steady time")
    add = parser.add_argument_group("outputs").add_argument
    add("--cases", nargs="+", choices=outputs.CASES, help="by default, all whose data is there")
    add("--peers", nargs="+", choices=outputs.PEERS, help="by default BlackJAX's; numpyro on a GPU")
    add("--chains", type=int, default=4)
    add("--warmup", type=int, help="by default, as many steps as --draws")
    add = parser.add_argument_group("uci").add_argument
    add("--sets", nargs="+", choices=UCI_SETS, default=UCI_SETS[:3])
    add("--splits", nargs="+", type=int, choices=range(20), default=[0], metavar="0..19")
    add("--tolerance", type=float, default=0.05, help="in nats a test row")
    add("--ladder", nargs=2, type=int, default=[500, 16000], metavar=("FIRST", "MOST"))
    add("--nuts-draws", type=int, default=300, help="and as many steps of warm-up")
    add = parser.add_argument_group("width").add_argument
    add("--features", nargs="+", default=[""], help="only rows whose names hold one of these")
    options = parser.parse_args(argv)
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    for part in options.parts:
        importlib.import_module(f"experiments.benchmarks.{part}").report(options)


if __name__ == "__main__":
    main()
