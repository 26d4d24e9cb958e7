"""Which AMD card a device is, and which one a name stands for. It needs neither torch nor a GPU."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelpool.amd_cards import CARDS, Card
from kernelpool.errors import KernelpoolError
from kernelpool.target import AMD_ARCHS, Target

_AMD_VENDOR = 0x1002


def identify(properties: Any, sysfs: Path = Path("/sys"), environ: Mapping[str, str] = os.environ) -> Target:
    """From torch's properties of one device, in which HIP has already applied the visible-device variables.

    A card that is unknown, or whose id cannot be read, goes by its architecture's name.
    """
    arch, cus = properties.gcnArchName.partition(":")[0], properties.multi_processor_count
    # On RDNA, HIP counts workgroup processors, which are pairs of CUs.
    if not arch.startswith("gfx9") and environ.get("GPU_ENABLE_WGP_MODE", "1") not in ("0", "false"):
        cus *= 2
    slot = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}"
    cards = [card for card in _cards_in(slot, sysfs) if card.arch == arch]
    # The MI250 and MI250X share an id, and differ in their CUs.
    card = min(cards, key=lambda card: card.cus != cus, default=None)
    return Target(arch, card.name if card else arch, cus)


def target_named(name: str, cus: int | None = None) -> Target:
    """From `gfx942`, `MI300A`, a partition such as `MI300X/38`, or a whole `gfx942/MI300X/304`.

    An architecture stands for the first of its cards that has `cus`; if none has, for an unknown card.
    """
    if name.count("/") > 1:
        return Target.parse(name)
    word, slash, count = name.partition("/")
    cus = _count(count, f"target {name!r}") if slash else cus
    word = re.sub(r"[\s_-]", "", word.partition(":")[0]).upper()
    for card in CARDS:
        if word == card.name or (word == card.arch.upper() and cus in (None, card.cus)):
            return Target(card.arch, card.name, cus or card.cus)
    if cus and word.lower() in AMD_ARCHS:
        return Target(word.lower(), word.lower(), cus)
    known = ", ".join([*AMD_ARCHS, *(card.name for card in CARDS)])
    raise KernelpoolError(f"there is no AMD target {name!r}; there are {known}")


def build_targets(names: Sequence[str] = (), environ: Mapping[str, str] = os.environ) -> list[Target]:
    """The named targets, or else those of `GPU_ARCHS` and `CU_NUM`. Never this machine's own GPU."""
    if names:
        return list(dict.fromkeys(map(target_named, names)))
    listed = [name for name in re.split(r"[;,\s]+", environ.get("GPU_ARCHS", "")) if name]
    if not listed or "native" in listed:
        raise KernelpoolError(
            "name a target with --target or GPU_ARCHS, such as gfx942 or MI300A; "
            "a build never takes it from the machine that it runs on"
        )
    count = environ.get("CU_NUM", "").strip()
    cus = None if count in ("", "0") else _count(count, "CU_NUM")
    return list(dict.fromkeys(target_named(name, cus) for name in listed))


def _count(text: str, source: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,4}", text.strip()):
        raise KernelpoolError(f"{source}: {text!r} is not a number of CUs")
    return int(text)


def _cards_in(slot: str, sysfs: Path) -> Iterator[Card]:
    """Any function of the slot will do: torch does not give it, and partitions have made-up ones."""
    for folder in sorted(sysfs.glob(f"bus/pci/devices/{slot}.*")):
        vendor, device, revision = (_hexadecimal(folder / name) for name in ("vendor", "device", "revision"))
        if vendor == _AMD_VENDOR:
            yield from (card for card in CARDS if device in card.ids and card.revision in (None, revision))


def _hexadecimal(path: Path) -> int | None:
    try:
        return int(path.read_text(), 16)
    except (OSError, ValueError):
        return None
