"""Benchmarks of the calls beside `mm`, for `sweep --ops`."""
