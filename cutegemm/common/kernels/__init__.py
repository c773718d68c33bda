"""The whole kernels that the NVIDIA back ends share. Their parts are in `common/device`."""
