"""Damaged files end in one clear error, whatever reads them."""

import contextlib
import os
import random
import signal
import threading
from pathlib import Path

import pytest
from isa.isa_samples import kernel_around

from kernelpool.errors import KernelpoolError
from kernelpool.isa import bundle, codeobject, containers, cubin, llvm
from kernelpool.isa.assemble import assemble, assemble_into
from kernelpool.isa.check import check
from kernelpool.isa.decode import decode
from kernelpool.isa.disassemble import disassemble
from kernelpool.isa.listing import listings
from kernelpool.isa.stats import statistics

TRIALS = int(os.environ.get("KERNELPOOL_TEST_TRIALS", 300))


def damaged(data, seed):
    generator, copy = random.Random(seed), bytearray(data)
    if seed % 10 == 0:
        return data[: generator.randrange(len(data))]
    # Most of a file is padding, and a change there tests nothing.
    places = [index for index in range(len(data)) if any(data[max(index - 3, 0) : index + 1])]
    for place in generator.sample(places, generator.choice([1, 2, 6])):
        copy[place] = generator.choice([0, 1, 0x80, 0xFF, generator.randrange(256)])
    return bytes(copy)


def test_code_objects(linked):
    refused = 0
    for seed in range(TRIALS):
        try:
            original = codeobject.parse(damaged(linked("gfx90a", 4), seed))
            check(original)
            for listing in listings(original.file.data):
                statistics(listing)
            assemble_into(disassemble(original).text, original)
        except KernelpoolError:
            refused += 1
    assert 0 < refused < TRIALS


@pytest.mark.parametrize("flags", [(), ("--offload-compress",)])
def test_bundles(linked, flags):
    data = linked("gfx942", 5, "--offload-arch=gfx90a", "--gpu-bundle-output", *flags)
    for seed in range(TRIALS // 3):
        with contextlib.suppress(KernelpoolError):
            start = damaged(data[:300], seed)
            held = containers.images(start + data[300:])
            assert all(len(image) < len(data) * 20 for image in held.values())
    with pytest.raises(KernelpoolError, match="truncated"):
        bundle.code_objects(data[:-200])


def test_cubins(compiled):
    data, refused = compiled("sm_80", "softmax", "fp16", 16)["cubin"], 0
    for seed in range(TRIALS):
        try:
            cubin.kernels(damaged(data, seed))
        except KernelpoolError:
            refused += 1
    assert 0 < refused < TRIALS


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"hello", "not an ELF file"), (b"\x7fELF\2\1", "truncated"), (b"CCOB", "truncated")],
)
@pytest.mark.parametrize("action", ["disasm", "stats", "check", "roundtrip"])
def test_one_message(command, action, content, message):
    Path("bad.co").write_bytes(content)
    status, printed = command("isa", action, "bad.co")
    assert status and "bad.co: " in printed and message in printed


def crash_llvm():
    server = llvm._server()._process.pid
    [worker] = Path(f"/proc/{server}/task/{server}/children").read_text().split()
    os.kill(int(worker), signal.SIGSEGV)


def test_a_crash_inside_llvm_is_survived():
    assert decode(bytes(4), "gfx942")
    threading.Timer(1, crash_llvm).start()
    with pytest.raises(KernelpoolError, match="LLVM stopped"):
        assemble(".rept 100000\n.rept 100000\nx = 1\n.endr\n.endr", "gfx942")
    assert decode(b"\0\0\x81\xbf", "gfx942")[0].text == "s_endpgm"
    crash_llvm()  # and between requests
    assert codeobject.parse(kernel_around("")).kernels["k"].code == b"\0\0\x81\xbf"
