"""What `force`, `tuning` and their like change for one thread, and the plans made under those settings."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kernelpool.runtime.device import Device, device_at


@dataclass(frozen=True)
class Settings:
    forced: tuple[str, ...] = ()  # kernel or family names, the innermost first
    tuning: bool = False
    atomics: bool = False
    device: Device | None = None  # an emulated device that takes the CPU's tensors

    def device_for(self, place: torch.device) -> Device:
        return self.device if self.device and place.type == "cpu" else device_at(place)


class _Plans(dict[Any, Any]):
    """A dict that can be weakly referred to."""


_every_threads_plans: weakref.WeakValueDictionary[int, _Plans] = weakref.WeakValueDictionary()


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


class _Local(threading.local):
    """Plans patch their argument buffers in place, so no two threads share one."""

    def __init__(self) -> None:
        self._by_settings: dict[Settings, _Plans] = {}
        self.adopt(Settings(tuning=is_set("KERNELPOOL_TUNE"), atomics=is_set("KERNELPOOL_ATOMICS")))

    def adopt(self, settings: Settings) -> None:
        self.settings = settings
        self.plans = self._by_settings.setdefault(settings, _Plans())
        _every_threads_plans[id(self.plans)] = self.plans


local = _Local()


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    before = local.settings
    local.adopt(dataclasses.replace(before, **changes))
    try:
        yield
    finally:
        local.adopt(before)


def forget_plans() -> None:
    """Make every thread choose again, after a new winner, kernel or pack."""
    for reference in _every_threads_plans.valuerefs():
        if plans := reference():
            plans.clear()
