"""4-bit weights times a few rows, straight from global memory."""
