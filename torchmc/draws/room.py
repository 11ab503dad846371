"""Whether more draws fit in memory."""

import psutil

CHECK_BYTES = 1 << 24
"""Memory that a growing run takes between two looks at what is left."""


def check_room(
    needed: int,
    error: type[Exception],
    remedy: str = "Hold fewer, with a smaller keep= or a larger thin=, or give a path=.",
) -> None:
    """Raise `error` unless that many more bytes fit in memory, with a tenth of it to spare."""
    available = psutil.virtual_memory().available
    if needed > 0.9 * available - 4 * CHECK_BYTES:
        raise error(
            f"the draws would take {needed / 1e9:.3g} GB more, and {available / 1e9:.3g} GB of "
            f"memory is free. {remedy}"
        )
