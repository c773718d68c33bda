"""LoRA's thin products."""
