import json
import sqlite3
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch

import kernelpool as kp
from kernelpool.build import digest
from kernelpool.errors import KernelpoolError, KernelpoolWarning
from kernelpool.home import BUNDLED
from kernelpool.manifest import CallableKernel
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.runtime import catalogue
from kernelpool.runtime.choose import defaults
from kernelpool.runtime.device import device_at
from kernelpool.runtime.settings import forget_plans
from kernelpool.runtime.site import example_site
from kernelpool.shapes import read_problems
from kernelpool.store import table, winners
from kernelpool.store.winners import Winner

CPU = device_at(torch.device("cpu")).target


def record(kernel, m=16, n=8):
    winner = Winner(CPU, Gemm(m=m, n=n, k=32), kernel, digest(catalogue.find(kernel)), us=1.5)
    winners.record([winner])
    return winner


def served(m=16, n=8):
    return kp.explain(kp.gemm, torch.ones(m, 32).bfloat16(), torch.ones(n, 32).bfloat16()).kernel


def enter_file(path, name, text):
    path.write_text(text)
    scope = {"__name__": path.stem}
    exec(compile(text, path, "exec"), scope)
    catalogue.enter(CallableKernel(name=f"gemm.{name}", op="gemm", function=scope[name], origin="test"))


def shape_list(path, count):
    path.write_text("op,sizes\n" + "".join(f"gemm,m=8 n={8 * (i + 1)} k=64\n" for i in range(count)))
    return path


def test_a_built_in_winner_serves_nearby_m_only():
    record("gemm.widened")
    assert [served(m) for m in (7, 8, 16, 32, 33)] == ["gemm.vendor", *["gemm.widened"] * 3, "gemm.vendor"]
    assert served(n=9) == "gemm.vendor"


def test_a_foreign_winner_serves_only_its_problem(tmp_path):
    enter_file(tmp_path / "a.py", "mine", "def mine(x, w, *rest):\n    return x @ w.T\n")
    record("gemm.mine")
    assert (served(16), served(17)) == ("gemm.mine", "gemm.vendor")


def test_editing_a_kernel_makes_only_its_own_records_stale(tmp_path):
    source = "def product(x, w):\n    return {}\n\ndef one(x, w, *rest):\n    return product(x, w)\n\n"
    source += "def two(x, w, *rest):\n    return x @ w.T  # {}\n"

    def load(*edits):
        for name in ("one", "two"):
            enter_file(tmp_path / "mine.py", name, source.format(*edits))

    load("x @ w.T", "a remark")
    record("gemm.one", n=8), record("gemm.two", n=16), record("gemm.widened", n=24)
    time.sleep(0.02)  # so that the file's time stamp moves on
    load("(w @ x.T).T", "another remark")
    with pytest.warns(KernelpoolWarning, match="stale .the kernel has changed"):
        assert served(n=8) == "gemm.vendor"
    assert (served(n=16), served(n=24)) == ("gemm.two", "gemm.widened")


def test_a_damaged_store_is_set_aside_and_calls_go_on(home):
    (home / "winners.sqlite").write_bytes(b"not a database" * 100)
    with pytest.warns(KernelpoolWarning, match="damaged"):
        assert served() == "gemm.vendor"
    (kept,) = home.glob("winners.sqlite.damaged-*")
    assert kept.read_bytes() == b"not a database" * 100
    record("gemm.widened")
    assert served() == "gemm.widened"


def test_a_newer_store_is_left_alone(home):
    record("gemm.widened")
    sqlite3.connect(home / "winners.sqlite").execute("PRAGMA user_version = 99").connection.close()
    before = (home / "winners.sqlite").read_bytes()
    with pytest.warns(KernelpoolWarning, match="newer kernelpool"):
        assert served() == "gemm.vendor"
    with pytest.raises(KernelpoolError, match="newer kernelpool"):
        record("gemm.vendor")
    assert (home / "winners.sqlite").read_bytes() == before


def test_tuning_works_where_nothing_can_be_written(home, monkeypatch):
    (home / "file").touch()
    monkeypatch.setenv("KERNELPOOL_HOME", str(home / "file" / "below"))
    monkeypatch.setattr(winners, "_unsaved", [])
    x = torch.ones(4, 32).bfloat16()
    with kp.tuning(), pytest.warns(KernelpoolWarning, match="this process only"):
        assert (kp.gemm(x, x) == 32).all()
    assert "winner" in kp.explain(kp.gemm, x, x).reason


def test_tuning_in_a_call_records_once_and_leaves_the_tensors_alone():
    x = torch.arange(128.0).reshape(4, 32).bfloat16()
    before = x.clone()
    with kp.tuning():
        kp.gemm(x, x)
        (first,) = winners.everything()
        forget_plans()
        kp.gemm(x, x)
    assert winners.everything() == [first] and torch.equal(x, before)


def test_export_and_import_lose_nothing(home, tmp_path, command, monkeypatch):
    saved = [record("gemm.widened"), record("gemm.vendor", m=300)]
    command("winners", "export", "-o", tmp_path / "w.csv")
    monkeypatch.setenv("KERNELPOOL_HOME", str(tmp_path / "other"))
    (tmp_path / "bad.csv").write_text((tmp_path / "w.csv").read_text().replace("m=300", "m=3.5"))
    assert "bad.csv:3: m is '3.5'" in command("winners", "import", tmp_path / "bad.csv", fails=True).stderr
    assert winners.everything() == []
    command("winners", "import", tmp_path / "w.csv")
    assert winners.everything() == saved


def test_a_killed_tune_resumes(tmp_path, command):
    shapes = shape_list(tmp_path / "shapes.csv", 60)
    process = subprocess.Popen(
        [sys.executable, "-m", "kernelpool", "tune", shapes], stderr=subprocess.DEVNULL
    )
    while len(winners.everything()) < 2:
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.wait()
    finished = winners.everything()
    statuses = [
        row["status"] for row in json.loads(command("tune", shapes, "--json", "--only", "vendor").stdout)
    ]
    assert statuses.count("already tuned") == len(finished) and statuses.count("tuned") == 60 - len(finished)
    assert set(finished) <= set(winners.everything())


def test_a_spent_budget_starts_no_race(tmp_path, command):
    rows = json.loads(command("tune", shape_list(tmp_path / "s.csv", 3), "--budget", 0, "--json").stdout)
    assert [row["status"] for row in rows] == ["out of time"] * 3


def test_eight_processes_share_one_empty_store_and_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPOOL_HOME", str(tmp_path / "new"))
    script = """
import sys
from kernelpool.build import build
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.kernels.gemm import gemv
from kernelpool.store import winners
from kernelpool.target import Target
sys.stdin.read()
print(build(gemv.kernel(bn=2, bk=512, warps=2), "sm_90").binary_hash)
for m in range(1, 21):
    problems = [Gemm(m=m, n=n, k=8) for n in (99, int(sys.argv[1]))]
    winners.record([winners.Winner(Target("sm_90", "H100", 132), problem, "k", "d") for problem in problems])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [
        subprocess.Popen([sys.executable, "-W", "error::UserWarning", "-c", script, str(n + 1)], **pipes)
        for n in range(8)
    ]
    for process in processes:
        process.stdin.close()
    assert len({process.stdout.read() for process in processes}) == 1
    assert [process.wait() for process in processes] == [0] * 8
    with warnings.catch_warnings(action="error"):
        assert len(winners.everything()) == 9 * 20
    assert len(list((tmp_path / "new" / "binaries-v1").iterdir())) == 1


@pytest.mark.gpu
def test_a_winner_whose_binary_changed_is_checked_once_and_kept():
    x, w = torch.randn(2, 8, 256, device="cuda").bfloat16()
    with kp.force("skinny"):
        found = kp.explain(kp.gemm, x, w)
    winners.record(
        [Winner(found.target, found.problem, found.kernel, digest(catalogue.find(found.kernel)), "old")]
    )
    kp.gemm(x, w)
    (winner,) = winners.everything()
    assert winner.kernel == found.kernel and winner.binary not in ("", "old")


def test_the_shipped_winners_cover_the_suite_and_none_is_stale():
    shipped = table.read_winners(BUNDLED / "winners" / "sm_90-132.csv")
    assert {winner.problem for winner in shipped} >= set(read_problems([Path("suite")]).problems)
    for winner in shipped:
        choice = next(defaults(example_site(winner.problem, winner.target)))
        assert (choice.kernel.name, choice.is_miss) == (winner.kernel, False), winner.problem
