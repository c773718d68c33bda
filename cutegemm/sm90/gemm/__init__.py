"""Hopper's GEMMs. Start reading at `kernel.py`."""
