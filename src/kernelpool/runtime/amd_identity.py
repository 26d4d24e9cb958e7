"""Which AMD card a device is."""

from typing import Any

from kernelpool.target import Target


def identify(properties: Any) -> Target:
    """From torch's device properties."""
    arch = properties.gcnArchName.partition(":")[0]
    return Target(arch, arch, properties.multi_processor_count)
