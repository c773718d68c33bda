"""Compiles CuTe DSL kernels and keeps them in a portable disk cache."""
