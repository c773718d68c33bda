"""Attention over whole sequences and over a KV cache."""
