"""A device that tensors live on: its identity and its driver."""

import functools
import platform
from dataclasses import dataclass

import torch

from kernelpool.runtime import amd_identity
from kernelpool.runtime.cuda import CudaDriver
from kernelpool.runtime.driver import Driver
from kernelpool.runtime.hip import HipDriver
from kernelpool.target import Target


@dataclass(frozen=True)
class Device:
    target: Target
    place: torch.device  # where its tensors are; the CPU for an emulated device
    driver: Driver  # on the CPU only callables run, and they need none of it

    @property
    def is_emulated(self) -> bool:
        return self.driver.is_emulated

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    def is_capturing(self) -> bool:
        if not self.is_gpu:
            return False
        with torch.cuda.device(self.place):
            return torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.place)


@functools.cache
def device_at(place: torch.device) -> Device:
    if place.type == "cpu":
        return Device(Target("cpu", platform.machine(), torch.get_num_threads()), place, Driver())
    if place.type != "cuda":
        raise ValueError(f"tensors must be on a CUDA or ROCm GPU or on the CPU, not on {place}")
    properties = torch.cuda.get_device_properties(place)
    if torch.version.hip:
        return Device(amd_identity.identify(properties), place, HipDriver(place.index))
    arch, sku = f"sm_{properties.major}{properties.minor}", properties.name.removeprefix("NVIDIA ")
    return Device(Target(arch, sku, properties.multi_processor_count), place, CudaDriver(place.index))


def best_devices() -> list[Device]:
    """Every visible GPU, or else the CPU."""
    places = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device_at(place) for place in places or [torch.device("cpu")]]
