"""Attention over a KV cache. Start reading at `kernel.py`."""
