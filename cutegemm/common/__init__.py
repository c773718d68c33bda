"""What the CuTe back ends share."""
