"""Inputs, peers and timing for the sweep and the benchmarks."""
