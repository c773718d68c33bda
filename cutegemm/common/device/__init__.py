"""The parts that CuTe kernels are made of. Only a build imports them, because they need the DSL."""
