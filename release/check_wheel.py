"""Report a wheel's size, and fail if it is too large or its pack lacks a target or an op.

Usage: python release/check_wheel.py WHEEL sm_90,gfx942
"""

import sys
import tempfile
import zipfile
from pathlib import Path

from kernelpool.pack import verify
from kernelpool.problem import problem_types
from kernelpool.runtime.packs import BUNDLED_PACK
from kernelpool.store.archive import Archive

MOST_BYTES = 60_000_000
MEMBER = f"kernelpool/data/{BUNDLED_PACK.name}"


def faults_of(wheel: Path, archs: list[str]) -> list[str]:
    size = wheel.stat().st_size
    print(f"{wheel.name}: {size / 1e6:.1f} MB")
    with zipfile.ZipFile(wheel) as contents, tempfile.TemporaryDirectory() as folder:
        if MEMBER not in contents.namelist():
            return ["it has no pack"]
        archive = Archive(Path(contents.extract(MEMBER, folder)))
        print(f"its pack: {verify.check(archive)} kernels, {archive.path.stat().st_size / 1e6:.1f} MB")
        present = {(table.arch, table.op) for table in archive.tables() if table.names}
    missing = [(arch, op) for arch in archs for op in problem_types() if (arch, op) not in present]
    too_large = [f"it is larger than {MOST_BYTES / 1e6:.0f} MB"] if size >= MOST_BYTES else []
    return too_large + [f"its pack has no {op} for {arch}" for arch, op in missing]


if __name__ == "__main__":
    sys.exit("\n".join(faults_of(Path(sys.argv[1]), sys.argv[2].split(","))) or 0)
