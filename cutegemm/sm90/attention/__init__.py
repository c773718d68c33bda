"""Hopper's attention over whole sequences. Start reading at `kernel.py`."""
