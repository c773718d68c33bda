"""The quantisers and the dequantiser."""
