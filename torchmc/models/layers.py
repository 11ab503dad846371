"""An RBM's two layers, each drawn given the other, on the fused primitives."""

import itertools
from functools import cached_property

import torch
from torch import Tensor

from torchmc.backends import normal_like, units_for
from torchmc.dynamics import metropolis
from torchmc.dynamics.randomness import Randomness
from torchmc.models.energies import Energies, softplus

JUMP_INTERVAL = 16
_SCOUTS, _SCOUTING_STEPS = 256, 20
_GUIDING_ROWS, _GUIDING_STEPS = 48, 3
_MANY_STEPS = 16
"""So many repay a copy of the weights in the layout that the upward product prefers."""


class Layers:
    """Units are [chains, units], outside autograd. Gaussian ones have unit variance.

    `weight` is [hidden, visible], in either layout. `key` fixes all the draws.
    """

    def __init__(
        self, weight: Tensor, visible_bias: Tensor, hidden_bias: Tensor, gaussian: bool, key: int
    ) -> None:
        self.weight, self.visible_bias, self.hidden_bias = weight, visible_bias, hidden_bias
        self.gaussian, self.units = gaussian, units_for(weight.device)
        self._upward = weight.T
        self._key, self._steps = key, itertools.count()

    def are_finite(self) -> bool:
        tensors = self.weight, self.visible_bias, self.hidden_bias
        return all(tensor.square().sum().isfinite() for tensor in tensors)

    def up(self, visible: Tensor) -> Tensor:
        """The hidden units' logits."""
        return self._affine(visible, self._upward, self.hidden_bias)

    def down(self, hidden: Tensor) -> Tensor:
        """The visible units' logits, or their means if they are Gaussian."""
        return self._affine(hidden, self.weight, self.visible_bias)

    def switch(self, logits: Tensor) -> Tensor:
        """In place."""
        return self.units.switch(logits, self._key, next(self._steps))

    def hidden(self, visible: Tensor) -> Tensor:
        return self.switch(self.up(visible))

    def visible(self, hidden: Tensor) -> Tensor:
        return self.drawn(self.down(hidden))

    def starts(self, chains: int) -> Tensor:
        """Visible units given random hidden ones, which lie in the basins of many modes."""
        return self.visible(self.switch(self.weight.new_zeros(chains, len(self.weight))))

    def generate(self, count: int, steps: int, mean: bool) -> Tensor:
        """Chains that jump among the modes which some scouts have found."""
        self._upward = self._upward.contiguous()
        visible = self.starts(count)
        jumps, rest = divmod(steps - 1, JUMP_INTERVAL)
        guides = self.gibbs(self.starts(_SCOUTS), _SCOUTING_STEPS) if jumps else visible
        for _ in range(jumps):
            hidden = self.jump(self.hidden(visible), guides)
            visible = self.gibbs(self.visible(hidden), JUMP_INTERVAL - 1)
        return self.gibbs(visible, rest + 1, mean=mean)

    def guides(self, data: Tensor) -> Tensor:
        """For `jump` in training: rows of the data, and scouts for modes where there is none."""
        rows = data[:_GUIDING_ROWS]
        return torch.cat([rows, self.gibbs(self.starts(1 + len(rows) // 4), _GUIDING_STEPS)])

    def jump(self, hidden: Tensor, guides: Tensor) -> Tensor:
        """A Metropolis-Hastings move between modes, which Gibbs sampling seldom crosses.

        Each chain is offered hidden units drawn given one of the visible `guides`, at random. So
        chains are shared out among the guides' modes in proportion to the mass of each.
        """
        logits, count = self._guiding(guides), len(hidden)
        self._randomness.begin(next(self._steps))
        picks = self._randomness.integers(len(guides), [count])
        both = torch.cat([hidden, self.switch(logits.index_select(0, picks))])
        offered = self._affine(both, logits.T, -softplus(logits).sum(1))
        # An exponential that underflows is ten times as slow.
        offered = offered.clamp_(min=offered.amax(1, keepdim=True) - 80).logsumexp(1)
        before, after = (self._hidden_free(both) + offered).view(2, count)
        accepted, _ = metropolis.accepts(before - after, self._randomness)
        return both[count:].where(accepted.unsqueeze(1), hidden)

    def observed(self, data: Tensor) -> Tensor:
        """A Bernoulli unit's value is the probability that it is on, and is drawn as such."""
        if self.gaussian:
            return data
        # No threshold is beyond these bounds, and a logarithm of 0 is a hundred times as slow.
        return self.switch((data / (1 - data)).contiguous().clamp_(1e-20, 1e20).log_())

    def gibbs(
        self, visible: Tensor, steps: int, clamp: Tensor | None = None, mean: bool = False
    ) -> Tensor:
        """Up and down so many times. `mean` leaves out the last draw."""
        given = visible
        if steps >= _MANY_STEPS:
            self._upward = self._upward.contiguous()
        for left in reversed(range(steps)):
            visible = self.down(self.hidden(visible))
            if left or not mean:
                visible = self.drawn(visible)
            elif not self.gaussian:
                visible.sigmoid_()
            if clamp is not None:
                torch.where(clamp, given, visible, out=visible)
        return visible

    def drawn(self, inputs: Tensor) -> Tensor:
        """Visible units, in place of their logits or means."""
        if not self.gaussian:
            return self.switch(inputs)
        if inputs.numel():
            inputs += normal_like([inputs], [0], self._key, next(self._steps))[0]
        return inputs

    def _guiding(self, guides: Tensor) -> Tensor:
        return self.up(guides)

    def _hidden_free(self, hidden: Tensor) -> Tensor:
        energies = Energies(self.weight, self.visible_bias, self.hidden_bias, self.gaussian)
        return energies.hidden_free(hidden, self.down(hidden))

    @cached_property
    def _randomness(self) -> Randomness:
        return Randomness(self._key, self.weight.device)

    def _affine(self, units: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
        total = units.new_empty(len(units), len(bias)).copy_(bias)
        return self.units.add_product(total, units, matrix)


class TemperedLayers(Layers):
    """With the energy (1 − β)·E₀ + β·E, where E₀ has only the visible biases `base`."""

    def __init__(self, energies: Energies, key: int, base: Tensor, beta: Tensor) -> None:
        super().__init__(*energies, key)
        self._base, self._beta = base, beta.to(base.dtype).unsqueeze(-1)

    def up(self, visible: Tensor) -> Tensor:
        return super().up(visible).mul_(self._beta)

    def down(self, hidden: Tensor) -> Tensor:
        inputs = super().down(hidden)
        return torch.lerp(self._base, inputs, self._beta, out=inputs)

    def _guiding(self, guides: Tensor) -> Tensor:
        return super().up(guides).mul_(self._beta.max())

    def _hidden_free(self, hidden: Tensor) -> Tensor:
        """Of each chain's own units, and then of those that it is offered."""
        free = super()._hidden_free
        cooled = (1 - self._beta) * self.hidden_bias
        return torch.cat([free(half) + (half * cooled).sum(-1) for half in hidden.chunk(2)])
