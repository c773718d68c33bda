"""RMSNorm and the rotary embedding."""
