"""The meaning of each call, in plain PyTorch."""
