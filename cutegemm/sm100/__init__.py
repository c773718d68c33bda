"""TMA and tcgen05 kernels for data-centre Blackwell."""
