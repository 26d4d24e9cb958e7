"""Proves kernels right, races them, and records the winners."""
