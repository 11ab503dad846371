"""The two ways in which a run reports trouble."""

import os
import warnings
from typing import Any

import torch

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


class SamplingError(RuntimeError):
    """The run cannot go on. The message names the cause and the remedy."""

    draws: Any = None
    """Those that the run had made by then, if any."""


class SamplingWarning(UserWarning):
    """The run goes on, but its draws should not be trusted."""


def warn(message: str, category: type[Warning] = SamplingWarning) -> None:
    """At the user's own line, however deep in torchmc and torch's wrappers it arises."""
    warnings.warn(message, category, skip_file_prefixes=_LIBRARIES)
