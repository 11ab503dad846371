"""Samplers as `torch.optim` optimizers, their schedules, and `record`."""
