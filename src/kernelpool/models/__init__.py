"""Whole models: routing their layers through the pool."""

from kernelpool.models.optimizing import Optimization, optimize

__all__ = ["Optimization", "optimize"]
