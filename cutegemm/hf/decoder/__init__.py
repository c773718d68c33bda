"""The fused decoder layer: `proofs.py` says which layers it can stand for."""
