"""Scripts on the public interface. Run one as `python -m experiments.NAME`."""
