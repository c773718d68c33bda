"""The parts of `python -m cutegemm.tune`."""
