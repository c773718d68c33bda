"""A saved sweep."""

import json


def saved(path, device, tflops, **more):
    """A sweep with only the fields that every version has written."""
    row = {"device": device, "format": "bf16", "size": 4096, "kernel": "k", "microseconds": 1.0}
    row |= {"tflops": tflops, "error": 0.0, "peak_tflops": None, "peer": "cuBLAS BF16"}
    row |= {"peer_tflops": 100.0, "ratio": tflops / 100}
    head = {"version": 1, "device": device, "torch": "2.11", "memcpy_gb_per_s": 1000.0}
    path.write_text(json.dumps({**head, "rows": [row], **more}))
    return str(path)
