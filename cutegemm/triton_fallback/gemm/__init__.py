"""The Triton GEMM, which takes every valid product on any GPU."""
