"""The mathematics of each update, free of devices, models and `torch.optim`."""
