"""Runs real sm100 and sm120 kernels on an H100. docs/testing.md says what that can show."""
