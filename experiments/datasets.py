"""Public data that is not shipped with the project."""

import os
from pathlib import Path

SOURCES = {
    "posteriordb": "posteriordb, github.com/stan-dev/posteriordb",
    "evidence": "Williams (1959) and Smith et al. (1988), as Friel and Wyse (2012) use it",
    "mnist.npz": "LeCun, Cortes and Burges, as MNIST",
    "uci": "the UCI Machine Learning Repository",
    "german_credit.npz": "the UCI Machine Learning Repository, as Statlog (German Credit)",
}


def locate(name: str) -> Path:
    """A file in the folder that TORCHMC_DATA names."""
    path = Path(os.environ.get("TORCHMC_DATA", "")) / name
    if "TORCHMC_DATA" not in os.environ or not path.exists():
        raise FileNotFoundError(
            f"this needs {name} in the folder that TORCHMC_DATA names. The data is published by "
            f"{SOURCES[name.split('/')[0]]}."
        )
    return path
