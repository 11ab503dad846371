"""Public data that is not shipped with the project."""

import gzip
import os
from pathlib import Path
from typing import Any

import numpy as np

FASHION = Path("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz")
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


def mnist(part: str) -> tuple[Any, Any]:
    """The "train" or "test" images, [rows, 28, 28] in [0, 1], and their labels."""
    with np.load(locate("mnist.npz")) as arrays:
        return arrays[f"x_{part}"] / np.float32(255), arrays[f"y_{part}"].astype(np.int64)


def fashion_mnist() -> Any:
    """The test images of Xiao, Rasul and Vollgraf's set, in the same form."""
    if not FASHION.exists():
        raise FileNotFoundError(f"this needs {FASHION}, from Debian's dataset-fashion-mnist.")
    pixels = np.frombuffer(gzip.decompress(FASHION.read_bytes()), np.uint8, offset=16)
    return pixels.reshape(-1, 28, 28) / np.float32(255)
