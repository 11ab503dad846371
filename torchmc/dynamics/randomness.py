"""The random numbers of an exact sampler's step."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class Randomness:
    """A generator of its own, seeded anew for each step, so that a run resumes from two integers.

    `shared` is one uniform number on the host, for a choice that all the chains make together.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device
        self._generator = torch.Generator(device)
        self.begin(0)

    def begin(self, step: int) -> None:
        digest = hashlib.blake2b(f"{self.seed} {step}".encode(), digest_size=22).digest()
        self._generator.manual_seed(int.from_bytes(digest[:8]))
        self._lent_seed = int.from_bytes(digest[8:16])
        self.shared = int.from_bytes(digest[16:]) / 2**48

    def normal(self, like: Tensor) -> Tensor:
        return torch.empty_like(like).normal_(generator=self._generator)

    def uniform(self, like: Tensor) -> Tensor:
        """In [0, 1)."""
        return torch.empty_like(like).uniform_(generator=self._generator)

    def integers(self, below: int, shape: Sequence[int]) -> Tensor:
        return torch.randint(below, shape, generator=self._generator, device=self.device)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Stand in for torch's global generators, which `torch.distributions` draws from."""
        kind = self.device.type
        with torch.random.fork_rng([] if kind == "cpu" else [self.device], device_type=kind):
            torch.default_generator.manual_seed(self._lent_seed)
            if kind != "cpu":
                state = torch.Generator(self.device).manual_seed(self._lent_seed).get_state()
                torch.get_device_module(self.device).set_rng_state(state, self.device)
            yield
