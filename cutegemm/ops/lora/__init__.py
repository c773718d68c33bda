"""`lora_linear` and `multi_lora_linear`."""
