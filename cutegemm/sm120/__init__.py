"""TMA and mma.sync kernels for GeForce and workstation Blackwell."""
