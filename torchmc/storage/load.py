"""From a path to `Draws`."""

import os
from pathlib import Path

from torch import nn

from torchmc.draws.draws import Draws
from torchmc.draws.joined import joined
from torchmc.errors import warn
from torchmc.storage import manifest
from torchmc.storage.spool import flush_within
from torchmc.storage.stored import Stored
from torchmc.targets.posterior import Posterior


def load(path: str | os.PathLike[str], model: nn.Module | Posterior | None = None) -> Draws:
    """The draws that `record` or `sample` has committed to `path` so far, read as they are needed.

    Args:
        model: what to predict with: the module, or the `Posterior` that was sampled.
    """
    root = manifest.folder_for(path)
    flush_within(root)
    stores = list(map(stored, manifest.parts_of(root) or [root]))
    lengths = {store.folder.name: store.shape[1] for store in stores}
    if len(set(lengths.values())) > 1:
        message = (
            f"the parts of {root} have {lengths} draws, so they are cut to the shortest that has "
            "any. Each can also be loaded by itself."
        )
        warn(message, UserWarning)
    settings = stores[0].manifest.identity
    if (
        len(stores) < (parts := min(settings.get("ranks", 1), settings.get("chains", 1)))
        and stores[0].folder != root
    ):
        warn(f"{root} has {len(stores)} of its {parts} parts", UserWarning)
    begun = [store for store in stores if store.shape[1]]
    draws = Draws(joined(begun) if begun else stores[0])
    return draws if model is None else draws.using(model)


def stored(folder: Path) -> Stored:
    if not (found := manifest.read(folder)):
        raise FileNotFoundError(f"no run is stored in {folder}: it has no {manifest.NAME}")
    return Stored(folder, found)
