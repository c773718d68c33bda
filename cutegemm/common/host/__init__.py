"""The host side of the CuTe kernels. It is plain Python, and never imports the DSL."""
