"""What runs under torchrun. Nothing here imports luigi or `pipeline`."""
