"""The primitives on the CPU, compiled by numba on first use and cached on disk."""
