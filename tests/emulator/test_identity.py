from types import SimpleNamespace

import pytest

from kernelpool.errors import KernelpoolError
from kernelpool.runtime.amd_identity import build_targets, identify, target_named
from kernelpool.target import Target


def plug(sysfs, slot, device, revision=0, vendor=0x1002):
    folder = sysfs / "bus/pci/devices" / slot
    folder.mkdir(parents=True)
    for name, text in {
        "vendor": f"{vendor:#06x}",
        "device": f"{device:#06x}",
        "revision": f"{revision:#04x}",
    }.items():
        (folder / name).write_text(text + "\n")
    return folder


def seen_by_torch(arch, processors, bus=0x0C, domain=0, device=0):
    return SimpleNamespace(
        gcnArchName=arch,
        multi_processor_count=processors,
        pci_domain_id=domain,
        pci_bus_id=bus,
        pci_device_id=device,
    )


@pytest.mark.parametrize(
    ("device", "revision", "processors", "expected", "xcds"),
    [
        (0x740C, 1, 104, "gfx90a/MI250/104", 1),
        (0x740C, 1, 110, "gfx90a/MI250X/110", 1),
        (0x7408, 0, 110, "gfx90a/MI250X/110", 1),
        (0x740F, 2, 104, "gfx90a/MI210/104", 1),
        (0x74A0, 0, 228, "gfx942/MI300A/228", 6),
        (0x74A1, 0, 304, "gfx942/MI300X/304", 8),
        (0x74B5, 0, 304, "gfx942/MI300X/304", 8),  # a virtual function
        (0x74A2, 0, 80, "gfx942/MI308X/80", 4),
        (0x74A5, 0, 304, "gfx942/MI325X/304", 8),
        (0x75A0, 0, 256, "gfx950/MI350X/256", 8),
        (0x75A3, 0, 256, "gfx950/MI355X/256", 8),
        # HIP counts pairs of CUs on these.
        (0x7550, 0xC0, 32, "gfx1201/RX9070XT/64", 1),
        (0x7550, 0xC3, 28, "gfx1201/RX9070/56", 1),
        (0x7550, 0xC2, 24, "gfx1201/RX9070GRE/48", 1),
        (0x7551, 0xC0, 32, "gfx1201/R9700/64", 1),
        (0x7551, 0xC8, 24, "gfx1201/R9600D/48", 1),
        # Partitions: DPX, CPX, TPX and DPX.
        (0x74A1, 0, 152, "gfx942/MI300X/152", 4),
        (0x74A1, 0, 38, "gfx942/MI300X/38", 1),
        (0x74A0, 0, 76, "gfx942/MI300A/76", 2),
        (0x74A2, 0, 40, "gfx942/MI308X/40", 2),
        # An unknown id, an unknown revision, and an id of another architecture.
        (0x75A8, 0, 128, "gfx950/gfx950/128", 4),
        (0x7550, 0xFF, 32, "gfx1201/gfx1201/64", 1),
        (0x74A1, 0, 104, "gfx90a/gfx90a/104", 1),
    ],
)
def test_card_is_named_by_its_pci_id(tmp_path, device, revision, processors, expected, xcds):
    plug(tmp_path, "0000:0c:00.0", device, revision)
    plug(tmp_path, "0000:0c:00.1", 0xAB40)  # its audio function
    arch, sku, cus = expected.split("/")
    target = identify(seen_by_torch(f"{arch}:sramecc+:xnack-", processors), tmp_path, {})
    assert (str(target), target.xcds) == (expected, xcds)
    assert sku == arch or target_named(f"{sku}/{cus}") == target


def test_each_device_of_a_mixed_machine_is_found_by_its_own_bus_id(tmp_path):
    plug(tmp_path, "0000:0c:00.0", 0x74A1)
    plug(tmp_path, "0001:0c:00.0", 0x74A5)
    plug(tmp_path, "0000:e3:02.3", 0x74B4)
    # In the order that HIP_VISIBLE_DEVICES=2,1 gives: the index plays no part.
    visible = [seen_by_torch("gfx942", 228, bus=0xE3, device=2), seen_by_torch("gfx942", 304, domain=1)]
    assert [identify(device, tmp_path, {}).sku for device in visible] == ["MI300A", "MI325X"]


@pytest.mark.parametrize("damage", ["no sysfs", "no file", "garbage", "another vendor"])
def test_an_unreadable_id_gives_the_architecture(tmp_path, damage):
    if damage != "no sysfs":
        folder = plug(
            tmp_path, "0000:0c:00.0", 0x74A1, vendor=0x1414 if damage == "another vendor" else 0x1002
        )
    if damage == "no file":
        (folder / "device").unlink()
    if damage == "garbage":
        (folder / "device").write_bytes(b"\xff\xfe")
    assert identify(seen_by_torch("gfx942", 304), tmp_path, {}) == Target("gfx942", "gfx942", 304)


def test_rdna_has_the_same_cus_in_either_mode(tmp_path):
    in_cu_mode = identify(seen_by_torch("gfx1201", 64), tmp_path, {"GPU_ENABLE_WGP_MODE": "0"})
    assert in_cu_mode == identify(seen_by_torch("gfx1201", 32), tmp_path, {})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gfx942", "gfx942/MI300X/304"),
        ("gfx942:sramecc+:xnack-", "gfx942/MI300X/304"),
        ("mi300a", "gfx942/MI300A/228"),
        ("RX 9070 XT", "gfx1201/RX9070XT/64"),
        ("gfx942/80", "gfx942/MI308X/80"),
        ("gfx942/100", "gfx942/gfx942/100"),
        ("gfx950/MI350X/32", "gfx950/MI350X/32"),
    ],
)
def test_names(name, expected):
    assert str(target_named(name)) == expected


@pytest.mark.parametrize("name", ["", "gfx1100", "MI300", "MI300X/0", "MI300X/-1", "MI300X/many", "gfx942//"])
def test_bad_names_are_refused(name):
    with pytest.raises(KernelpoolError, match="target"):
        target_named(name)


@pytest.mark.parametrize(
    ("flags", "environ", "expected"),
    [
        ([], {"GPU_ARCHS": "gfx942;gfx950;gfx942"}, ["gfx942/MI300X/304", "gfx950/MI355X/256"]),
        ([], {"GPU_ARCHS": "gfx942", "CU_NUM": "228"}, ["gfx942/MI300A/228"]),
        ([], {"GPU_ARCHS": "MI300X", "CU_NUM": "38"}, ["gfx942/MI300X/38"]),
        ([], {"GPU_ARCHS": "gfx942", "CU_NUM": "0"}, ["gfx942/MI300X/304"]),
        (["MI325X"], {"GPU_ARCHS": "gfx950", "CU_NUM": "80"}, ["gfx942/MI325X/304"]),
    ],
)
def test_build_targets(flags, environ, expected):
    assert list(map(str, build_targets(flags, environ))) == expected


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({}, "never takes it"),
        ({"GPU_ARCHS": "native"}, "never takes it"),
        ({"GPU_ARCHS": "gfx942", "CU_NUM": "x"}, "CU_NUM"),
    ],
)
def test_a_build_never_guesses_its_target(environ, message):
    with pytest.raises(KernelpoolError, match=message):
        build_targets([], environ)
