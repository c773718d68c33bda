"""The calls that take a whole model."""
