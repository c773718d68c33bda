"""Hopper's attention over a KV cache. Start reading at `kernel.py`."""
