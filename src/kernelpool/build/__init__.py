"""From a manifest to binaries that a driver can load. Needs no GPU and does not import torch."""

from kernelpool.build.built import Built, build
from kernelpool.build.digest import digest

__all__ = ["Built", "build", "digest"]
