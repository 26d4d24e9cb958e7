"""Devices and their drivers, the choice of a kernel, and its launch."""
