"""TMA and wgmma kernels for Hopper."""
