"""What the CuTe back ends share on the host. All of it is plain Python."""
