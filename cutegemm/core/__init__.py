"""What every layer shares: problems, the GPU, the `Kernel` protocol and the settings."""
