"""Number formats, scale layouts and quantised tensors."""
