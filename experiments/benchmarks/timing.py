"""Times contenders in turn, so that a busy spell on the machine hits them all."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

Step = Callable[[], object]


def race(
    steps: Mapping[str, Step], device: torch.device, rounds: int, seconds: float
) -> dict[str, NDArray[np.float64]]:
    """Seconds a call, for each round. A contender's turn in a round lasts about `seconds`."""

    def timed(step: Step, calls: int) -> float:
        step()  # The last contender's threads and cache lines make way.
        _wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        _wait(device)
        return (time.perf_counter() - start) / calls

    for step in steps.values():
        timed(step, 1)
    calls = {name: max(1, round(seconds / timed(step, 1))) for name, step in steps.items()}
    table = [[timed(step, calls[name]) for name, step in steps.items()] for _ in range(rounds)]
    return dict(zip(steps, np.array(table).T, strict=True))


@contextmanager
def one_core() -> Iterator[None]:
    """For torch, and for JAX, which has no setting for it. This needs Linux."""
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()

    def confine(allowed: set[int], count: int) -> None:
        torch.set_num_threads(count)
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, allowed)

    confine({min(cores)}, 1)
    try:
        yield
    finally:
        confine(cores, threads)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
