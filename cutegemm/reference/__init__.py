"""The meaning of each op in plain PyTorch, which CPU tensors run and self-checks compare with."""
