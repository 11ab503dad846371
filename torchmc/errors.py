"""The two ways in which a run reports trouble."""


class SamplingError(RuntimeError):
    """The run cannot go on. The message names the cause and the remedy."""


class SamplingWarning(UserWarning):
    """The run goes on, but its draws should not be trusted."""
