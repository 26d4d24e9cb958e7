import dataclasses
import random
import subprocess
import sys
import textwrap

import pytest

from kernelpool.build import Built
from kernelpool.ops.general_problems import GENERAL
from kernelpool.pack import selection, writer
from kernelpool.pack.targets import wanted_targets
from kernelpool.problem import ProblemError
from kernelpool.runtime import packs

SIZES = (1, 1, 2, 3, 5, 7, 8, 16, 31, 32, 64, 96, 128, 200, 256, 1024, 1027, 4096, 7168, 20000)


@pytest.fixture(autouse=True)
def no_packs(monkeypatch):
    monkeypatch.setattr(packs, "loaded", type(packs.loaded)())


@pytest.fixture(scope="session")
def hollow_pack():
    """Writes a pack with stand-ins for binaries, so that tests of choices and arguments compile nothing."""

    def write(path, target, problems=(), winners=(), is_private=False, **options):
        drafts = selection.select(wanted_targets([target]), problems, winners, **options)
        builds = {
            (arch, name): Built(manifest, tuple(launch.source.entry.encode() for launch in manifest.launches))
            for (arch, _), draft in drafts.items()
            for name, manifest in draft.manifests.items()
        }
        writer.write(path, drafts, builds, is_private=is_private)
        return path

    return write


@pytest.fixture(scope="session")
def random_problems():
    """Problems of an op's general kinds, with some of their sizes changed."""

    def draw(op, count):
        choose, general = random.Random(op), GENERAL[op]
        shapes = (*general.usual, *(shape.removesuffix(" sliced=1") for shape in general.awkward))
        starts = [
            problem for kind in general.kinds for problem in selection.general_problems(op, shapes, kind)
        ]
        starts += list(selection.general_problems(op, general.usual, general.kinds[0])) * len(general.kinds)
        starts = [dataclasses.replace(p, **{p.elastic: 19}) if p.traffic > 1 << 31 else p for p in starts]
        found = []
        while len(found) < count:
            start = choose.choice(starts)
            names = [n for n, v in start.values.items() if type(v) is int and n not in general.flags]
            changes = {name: choose.choice(SIZES) for name in names if choose.random() < 0.3}
            try:
                problem = dataclasses.replace(start, **changes)
            except ProblemError:
                continue
            if problem.traffic < 1 << 33 and problem.values.get("top", 1) <= 16:
                found.append(problem)
        return found

    return draw


@pytest.fixture
def without_triton():
    """Runs a script in a process that cannot import Triton, and returns what it printed."""

    def run(script):
        head = "import sys\nsys.modules['triton'] = None\nimport torch, kernelpool as kp\n"
        done = subprocess.run(
            [sys.executable, "-c", head + textwrap.dedent(script)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
