"""From a public call to a launch."""

from kernelpool.dispatch.warm import dispatcher

__all__ = ["dispatcher"]
