"""Reads other projects' quantised checkpoints, and reads and writes our own."""
