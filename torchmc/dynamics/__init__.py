"""The mathematics of each update, free of devices and of `torch.optim`."""
