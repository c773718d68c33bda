"""Triton kernels, for any GPU and for whatever a CuTe kernel refuses."""
