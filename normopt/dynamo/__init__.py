"""`torch.compile(model, backend="normopt")`."""
