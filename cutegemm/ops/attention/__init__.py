"""`attention`, `decode_attention` and `append_kv`."""
