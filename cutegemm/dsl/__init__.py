"""Parts that CuTe DSL kernels share. Only a build imports them."""
