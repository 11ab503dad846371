"""The warm-up: step size, metric and trajectory length.

Each part keeps its state in attributes that are plain values and tensors, and never writes to a
tensor in place. So `vars(part)` is a checkpoint.
"""
