"""The parts of `python -m cutegemm.sweep`."""
