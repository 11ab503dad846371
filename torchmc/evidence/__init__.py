"""The integral of a target, with an error bar and a verdict."""
