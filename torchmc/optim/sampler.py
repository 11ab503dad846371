"""What every sampler that is a `torch.optim.Optimizer` shares: groups, priors and checkpoints."""

from functools import cached_property
from typing import Any, Literal, TypedDict

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim.optimizer import Optimizer, ParamsT

from torchmc import arguments, ranks, shards
from torchmc.errors import SamplingError
from torchmc.optim import checkpoint, groups, replicas
from torchmc.optim.groups import Group
from torchmc.targets import priors
from torchmc.tensors import working_dtype
from torchmc.wrappers import bare_model


class Options(TypedDict, total=False):
    """The optional arguments of `Sampler`, which every sampler takes."""

    prior: Distribution | Literal["in_loss"] | None
    weight_decay: float
    anchored: bool
    temperature: float
    seed: int | None
    chain: int | None
    distributed: bool


class Sampler(Optimizer):
    """An optimizer that samples exp(−U / temperature), with U = num_data · loss − log prior.

    Args:
        params: a module, or parameters, named parameters or groups as in `torch.optim`. A group
            can set any argument but `num_data`, `warmup` and the last three below.
        lr: as for `torch.optim.SGD`.
        num_data: the number of terms that the loss, a mean negative log-likelihood, would average
            over the whole data set.
        prior: a distribution, applied elementwise; a `HierarchicalNormal`, whose precisions are
            sampled too; or "in_loss" if the loss includes −log prior / num_data.
        weight_decay: in place of `prior`, a Gaussian one of precision num_data · weight_decay.
        anchored: apply the prior to the distance from the weights as they are now.
        temperature: 1 for the Bayes posterior, 0 to optimise.
        seed: fixes the noise. None draws one from torch's global generator.
        chain: a number that gives this chain noise of its own. Under `torch.distributed`, ranks
            with the same `chain` are replicas or shards of one, and use the first one's seed.
        distributed: False lets one rank of a job work by itself.
    """

    _extra_defaults: Group = {}  # noqa: RUF012
    _takes_bounded_priors = False

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | None,
        *,
        num_data: int,
        prior: Distribution | Literal["in_loss"] | None = None,
        weight_decay: float = 0.0,
        anchored: bool = False,
        temperature: float = 1.0,
        seed: int | None = None,
        chain: int | None = None,
        distributed: bool = True,
    ) -> None:
        ranks.are_several(distributed)
        params = bare_model(params)
        self._module = params if isinstance(params, nn.Module) else None
        self.distributed = distributed
        # These wait for a step: torch.distributed.checkpoint makes no state if there is any.
        self._anchors: dict[Tensor, Tensor] = {}
        self._forget()
        defaults = {
            "lr": lr,
            "prior": prior,
            "weight_decay": weight_decay,
            "anchored": anchored,
            "temperature": temperature,
            "sampler": type(self).__name__,
            "format": checkpoint.FORMAT,
            "num_data": arguments.whole("num_data", num_data, at_least=1),
            "seed": arguments.seed(seed),
            "chain": None if chain is None else arguments.whole("chain", chain, at_least=0),
            "step": 0,
            "warmup": 0,
            **self._extra_defaults,
        }
        super().__init__(
            params.named_parameters() if isinstance(params, nn.Module) else params, defaults
        )
        if not self.sampled:
            raise ValueError("there is nothing to sample: no parameter has requires_grad=True")
        # The groups have their own copies of the prior. So must groups that are added later.
        if isinstance(prior, Distribution):
            self.defaults["prior"] = priors.elementwise(prior, self._takes_bounded_priors)

    @property
    def steps_taken(self) -> int:
        """The number of steps taken, warm-up included."""
        return self.param_groups[0]["step"]

    @property
    def warmup(self) -> int:
        """The number of first steps in which the sampler tunes itself, and is not recorded."""
        return self.param_groups[0]["warmup"]

    @property
    def is_tuning(self) -> bool:
        """Whether the next step is one of a warm-up that tunes `lr`."""
        return self.steps_taken < self.warmup

    @property
    def sampled(self) -> list[Tensor]:
        """The parameters that it moves."""
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    @cached_property
    def replicas(self) -> ranks.Ranks:
        """The ranks that run this chain. They meet at the first step, when the job has begun."""
        return ranks.meet(self.distributed, self.param_groups[0]["chain"])

    @property
    def precisions(self) -> dict[Tensor, Tensor]:
        """Each parameter's current precision under a `HierarchicalNormal`, from the first step."""
        return {p: state["precision"] for p, state in self.state.items() if "precision" in state}

    def add_param_group(self, param_group: Group) -> None:
        shared = [key for key in groups.RUN_KEYS if key in self.defaults]
        run = {key: self.param_groups[0][key] for key in shared if self.param_groups}
        group = groups.complete(param_group, self.defaults | run, self._takes_bounded_priors)
        self._check_group(group)
        super().add_param_group(group)
        sampled = [param for param in group["params"] if param.requires_grad]
        try:
            for param in sampled:
                groups.check_parameter(param, group, self.describe)
        except TypeError, ValueError:
            self.param_groups.pop()
            raise
        for param in sampled if group["anchored"] else ():
            self._anchors[param] = param.detach().to(working_dtype(param.dtype), copy=True)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        params = [param for group in self.param_groups for param in group["params"]]
        for index, param in enumerate(params):
            if param in self._anchors:
                saved["state"][index] = {"anchor": self._anchors[param]}
        return saved | {"param_groups": list(map(checkpoint.encode_group, saved["param_groups"]))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state: dict[Tensor, dict[str, Tensor]] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            decoded = list(
                map(checkpoint.decode_group, saved["param_groups"], self.param_groups, strict=False)
            )
            found = checkpoint.decode_state(saved, self.param_groups)
            anchors = {p: own["anchor"] for p, own in found.items() if own.keys() == {"anchor"}}
            state.update((p, own) for p, own in found.items() if p not in anchors)
            self._anchors = anchors
            return {"state": {}, "param_groups": decoded + saved["param_groups"][len(decoded) :]}

        # As the innermost pair of hooks, these keep the state from torch and from no one else.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("_module", "_anchors", "distributed")}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def draw(self) -> dict[Tensor, Tensor]:
        """Each sampled parameter's current value in full precision, for keeping as a draw."""
        raise NotImplementedError

    def weight(self) -> float:
        """That of a draw taken now, on any scale. Zero says not to take one."""
        raise NotImplementedError

    def transition(self) -> dict[str, Tensor]:
        """The statistics of the latest step's Metropolis test, if there was one."""
        return {}

    def attach(self, model: nn.Module) -> None:
        """Learn the parameters' names and the buffers from the module that holds them."""
        self._module = model

    def describe(self, param: Tensor) -> str:
        """A parameter as messages name it."""
        for name, candidate in self._module.named_parameters() if self._module is not None else ():
            if candidate is param:
                return f"parameter '{name}'"
        for number, group in enumerate(self.param_groups):
            for index, candidate in enumerate(group["params"]):
                if candidate is param and "param_names" in group:
                    return f"parameter '{group['param_names'][index]}'"
                if candidate is param:
                    return f"parameter {index} of group {number} (shape {list(param.shape)})"
        raise KeyError(param)

    def _agree(self) -> None:
        """Take the first replica's seed. Noise that differed would drive the replicas apart."""
        own = self.param_groups[0]
        found = self.replicas.exchange((own["seed"], own["step"], own["num_data"]))
        if len({own[1:] for own in found}) > 1:
            raise SamplingError(
                f"replicas of one chain differ in (step, num_data): {[f[1:] for f in found]}. "
                "Load the same checkpoint on each, and give each the size of the whole data set."
            )
        for group in self.param_groups:
            group["seed"] = found[0][0]
        if ranks.are_several(True):
            replicas.require_whole_team(self.replicas, self.sampled)

    def _place_anchors(self) -> None:
        """Those of the first replica, whose weights DistributedDataParallel gives to the rest."""
        for param, anchor in self._anchors.items():
            if not shards.is_sharded(anchor):
                self.replicas.broadcast(anchor)
            self.state[param]["anchor"] = anchor
        self._anchors = {}

    def _check_group(self, group: Group) -> None:
        """Check the sampler's own settings in a new group."""

    def _forget(self) -> None:
        """Drop all that is derived from the groups and the state."""
