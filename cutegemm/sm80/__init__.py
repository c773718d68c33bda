"""cp.async and mma.sync kernels for Ampere and Ada."""
