"""How a run ends: with a verdict, or early, with the draws that it had made."""

from collections.abc import Callable

from torchmc.draws.draws import Draws
from torchmc.errors import warn


def concluded[Result: Draws](
    run: Callable[[], Result],
    so_far: Callable[[], Result | None],
    judge: Callable[[Result], list[str]] = lambda _: [],
) -> Result:
    """The result of `run`, with a warning of its faults. Neither Ctrl-C nor an error loses all."""
    try:
        result = run()
    except KeyboardInterrupt:
        if (partial := so_far()) is None:
            raise
        warn(f"interrupted: returning what was made so far, {partial!r}")
        return partial
    except Exception as error:
        if (partial := so_far()) is not None:
            vars(error)["draws"] = partial
            error.add_note(f"This error's `draws` has what was made so far, {partial!r}.")
        raise
    if faults := judge(result):
        warn("these draws should not be trusted. " + " ".join(faults))
    return result


def summary_faults(draws: Draws) -> list[str]:
    try:
        return draws.summary().faults
    except (Exception, KeyboardInterrupt) as error:  # A finished run is never lost.
        return [f"They could not be judged, as summary() raised {error!r}."]
