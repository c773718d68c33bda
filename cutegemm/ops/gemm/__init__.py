"""The matrix products: `mm`, `linear` and `grouped_mm`, and the one product that they share."""
