"""`patch_torch`, and the meaning of the torch ops that it serves."""
