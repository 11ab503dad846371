import torch
import torch.nn.functional as F

import torchmc
from tests.problems import X, Y, build, network


def contents(draws):
    values = {name: draws[name] for name in draws.names}
    return {"values": values, "weights": draws.weights, "stats": draws.stats}


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Loop:
    """A user's loop, with running statistics, a frozen bias and steps that cannot be kept."""

    def __init__(self, path=None, cls=torchmc.SGHMC, thin=3, x=X, model_seed=0, **options):
        self.model, self.x = network(model_seed, batch_norm=True), x
        self.model[0].bias.requires_grad_(False)
        self.sampler = build(cls, self.model, **{"lr": 0.3} if cls is torchmc.MALA else options)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.sampler, lambda n: (n + 1) % 5 / 4)
        self.draws = torchmc.record(self.model, self.sampler, burn_in=4, thin=thin, path=path)

    def closure(self):
        self.sampler.zero_grad()
        loss = F.cross_entropy(self.model(self.x), Y)
        loss.backward()
        return loss

    def until(self, step):
        while self.sampler.steps_taken < step:
            self.sampler.step(self.closure)
            self.scheduler.step()
        return self

    def save(self, path):
        torch.save([part.state_dict() for part in self._parts()], path)
        return self

    def load(self, path):
        for part, saved in zip(self._parts(), torch.load(path), strict=True):
            part.load_state_dict(saved)
        return self

    def _parts(self):
        return self.model, self.sampler, self.scheduler
