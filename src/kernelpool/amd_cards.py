"""AMD's cards, from ROCm's hardware specifications and libdrm's list of PCI ids."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    arch: str
    cus: int  # of one device, unpartitioned; an MI250 is two devices
    xcds: int
    ids: tuple[int, ...]  # PCI device ids: the card, its virtual function, and their variants
    revision: int | None = None  # where boards share an id


# The first of each architecture stands for it where only the architecture is named.
CARDS = (
    Card("MI250", "gfx90a", 104, 1, (0x740C,)),
    Card("MI250X", "gfx90a", 110, 1, (0x7408, 0x740C)),
    Card("MI210", "gfx90a", 104, 1, (0x740F,)),
    Card("MI300X", "gfx942", 304, 8, (0x74A1, 0x74B5, 0x74A9, 0x74BD)),
    Card("MI325X", "gfx942", 304, 8, (0x74A5, 0x74B9)),
    Card("MI300A", "gfx942", 228, 6, (0x74A0, 0x74B4)),
    Card("MI308X", "gfx942", 80, 4, (0x74A2, 0x74B6, 0x74A8, 0x74BC)),
    Card("MI355X", "gfx950", 256, 8, (0x75A3, 0x75B3)),
    Card("MI350X", "gfx950", 256, 8, (0x75A0, 0x75B0)),
    Card("R9700", "gfx1201", 64, 1, (0x7551,), 0xC0),
    Card("R9600D", "gfx1201", 48, 1, (0x7551,), 0xC8),
    Card("RX9070XT", "gfx1201", 64, 1, (0x7550,), 0xC0),
    Card("RX9070", "gfx1201", 56, 1, (0x7550,), 0xC3),
    Card("RX9070GRE", "gfx1201", 48, 1, (0x7550,), 0xC2),
)


def visible_xcds(arch: str, sku: str, cus: int) -> int:
    """A partition has its share of the dies. An unlisted card is taken for its architecture's first."""
    kin = [card for card in CARDS if card.arch == arch]
    card = next((card for card in kin if card.name == sku), kin[0] if kin else None)
    return max(1, min(card.xcds, round(cus * card.xcds / card.cus))) if card else 1
