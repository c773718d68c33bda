"""The loop of `cutegemm.generate`. transformers prepares its inputs, and `loop.py` runs it."""
