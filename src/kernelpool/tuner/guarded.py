"""Tensors between guard bands, with poison wherever nothing was put."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernelpool.runtime.device import Device
from kernelpool.runtime.plan import Memory
from kernelpool.runtime.site import alignment, span

GUARD_BYTES = 1 << 16
NAN = 0xFF  # in every float type but e4m3fnuz
HUGE = 0x7B  # finite in every float type, so that a second run starts from other bits
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


class Guarded:
    """A tensor with the layout and alignment of `model`, and no values yet."""

    def __init__(self, model: Tensor, place: torch.device, poison: int) -> None:
        start, size = GUARD_BYTES + alignment(model) % 16, span(model)
        total = start + size + GUARD_BYTES
        self.arena = torch.full((total + -total % 8,), poison, dtype=torch.uint8, device=place)
        self.tensor = (
            self.arena[start : start + size].view(model.dtype).as_strided(model.shape, model.stride())
        )
        self.poisoned = bits(self.arena[: model.itemsize].view(model.dtype)).clone()
        self._poison = poison

    def take(self) -> Tensor:
        """The values. Poison takes their place, so that `is_clean` tells if anything else was written."""
        values = bits(self.tensor).clone()
        bits(self.tensor).copy_(self.poisoned[0])
        return values.view(self.tensor.dtype)

    def is_clean(self) -> bool:
        return bool((self.arena == self._poison).all())


class GuardedMemory(Memory):
    """Workspace that starts poisoned, with a guard band around each part."""

    def __init__(self, device: Device, poison: int) -> None:
        super().__init__(device)
        self._poison = poison
        self._guards: list[Tensor] = []
        self._zeros: list[Tensor] = []

    def scratch(self, sizes: Sequence[int]) -> tuple[Callable[[], Tensor], list[int]]:
        steps = (size + -size % 256 + GUARD_BYTES for size in sizes)
        *starts, end = itertools.accumulate(steps, initial=GUARD_BYTES)
        block = torch.full((end,), self._poison, dtype=torch.uint8, device=self.device.place)
        stops = [0, *(start + size for start, size in zip(starts, sizes, strict=True))]
        self._guards += [block[stop:start] for stop, start in zip(stops, [*starts, end], strict=True)]
        return lambda: block, starts

    def kept_zero(self, size: int) -> Callable[[int], int]:
        block, (start,) = self.scratch([size])
        self._zeros.append(block()[start : start + size].zero_())
        return lambda stream: block().data_ptr() + start

    def fault(self) -> str | None:
        if self._guards and (torch.cat(self._guards) != self._poison).any():
            return "wrote outside its workspace"
        return "left its kept_zero workspace not zero" if any(part.any() for part in self._zeros) else None
