"""The one file of a run that is ever replaced. Replacing it is what commits."""

import json
import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from torchmc.draws.origin import Origin
from torchmc.storage import files
from torchmc.storage.digests import PREFIX

NAME = "manifest.json"
FORMAT = 1
CONSTANTS = "constants.safetensors"

_KIND = "torchmc draws"
_MOST_BYTES = 1 << 26


@dataclass(frozen=True)
class Manifest:
    """What a folder holds, as of its latest commit.

    Attributes:
        run: a random name, which each of its files bears.
        identity: what must be the same for the run to be resumed.
        commits: so far. The latest has left a state file to resume from.
        segments: the number of files of draws.
        names: of the values, in order.
        origin: the fields of an `Origin`.
    """

    run: str
    identity: dict[str, Any]
    commits: int = 0
    segments: int = 0
    names: list[str] = field(default_factory=list)
    origin: dict[str, Any] = field(default_factory=dict)

    def put(self, folder: Path) -> None:
        text = json.dumps({"kind": _KIND, "format": FORMAT, **asdict(self)}, indent=1)
        files.put(folder / NAME, lambda staged: staged.write_text(text, "utf-8"))

    def require(self, identity: dict[str, Any], folder: Path) -> None:
        """Raise if anything that both state is not the same."""
        for what, now in json.loads(json.dumps(identity)).items():
            if (then := self.identity.get(what, now)) != now:
                is_digest = isinstance(now, str) and now.startswith(PREFIX)
                difference = what if is_digest else f"{what}: now {now}, not {then}"
                raise another_run(folder, difference)


def read(folder: Path) -> Manifest | None:
    """None if there is no run in the folder."""
    path = folder / NAME
    if not path.exists():
        if any(folder.glob("draws-*.safetensors")):
            raise files.damaged(path, "is missing")
        return None
    try:
        found = json.loads(path.read_bytes()) if path.stat().st_size < _MOST_BYTES else None
    except ValueError, RecursionError:
        raise files.damaged(path, "is truncated, or was not written by torchmc") from None
    if not isinstance(found, dict) or found.get("kind") != _KIND:
        raise files.damaged(path, "was not written by torchmc")
    if found.get("format") != FORMAT:
        raise ValueError(
            f"{path} has format {found.get('format')}, and this release of torchmc reads up to "
            f"{FORMAT}. Upgrade torchmc."
        )
    for entry in fields(Manifest):
        if not isinstance(found.get(entry.name), get_origin(entry.type) or entry.type):  # type: ignore[arg-type]
            raise files.damaged(path, f"is damaged, in its {entry.name!r}")
    if found["origin"].keys() - Origin._fields:
        raise files.damaged(path, "is damaged, in its 'origin'")
    return Manifest(**{entry.name: found[entry.name] for entry in fields(Manifest)})


def folder_for(path: Any, part: int | None = None) -> Path:
    """Of a user's `path`. Several writers have a `part` each, which `load` puts together."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    root = Path(path).expanduser().resolve()
    if path == "" or root.is_file():
        raise ValueError(f"a stored run is a folder, and {str(path)!r} is not one")
    return root if part is None else root / f"part-{part}"


def parts_of(root: Path) -> list[Path]:
    found = [part for part in root.glob("part-*") if part.is_dir() and read(part)]
    return sorted(found, key=lambda part: (len(part.name), part.name))


def segment(number: int) -> str:
    return f"draws-{number:06d}.safetensors"


def state(commit: int) -> str:
    return f"state-{commit % 2}.safetensors"


def another_run(folder: Path, difference: str) -> ValueError:
    return ValueError(
        f"{folder} holds another run, which is never overwritten. This one differs in its "
        f"{difference}. Use a new path, or resume it as it was begun: for record, load the "
        "state_dict of both the model and the sampler."
    )
