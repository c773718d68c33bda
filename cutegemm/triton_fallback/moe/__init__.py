"""The steps around the two products of `moe`."""
