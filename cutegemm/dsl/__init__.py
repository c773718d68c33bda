"""Parts that CuTe DSL kernels share. Only a build imports those that need the DSL."""
