"""The library on real problems, through its public interface.

Each module has `run(quick, seed, device)`, as those of the gallery do.
"""

NAMES = ["uci", "mnist", "fidelity", "sbc"]
