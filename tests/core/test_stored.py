"""What a release wrote still opens whole, and what a later release may write is refused.

Each folder of `stored/` was written by the release that it is named after, and is never written again.
"""

import contextlib
import json
import shutil
import sqlite3
import zipfile
from pathlib import Path

import pytest
import torch

import kernelpool as kp
from kernelpool.build import digest
from kernelpool.errors import KernelpoolError
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.pack import verify
from kernelpool.problem import parse_problem
from kernelpool.runtime import catalogue, packs
from kernelpool.runtime.amd_identity import target_named
from kernelpool.runtime.site import example_site
from kernelpool.store import misses, table, winners
from kernelpool.store.archive import INDEX, Archive
from kernelpool.store.winners import Winner

MI300X = target_named("MI300X")
NEWER = "has format 2, from a newer kernelpool; this one reads 1"


@pytest.fixture
def stored(home, monkeypatch):
    """The home folder, with all that 0.1.0 wrote in it."""
    monkeypatch.setattr(packs, "loaded", type(packs.loaded)())
    return shutil.copytree(Path(__file__).parent / "stored" / "0.1.0", home, dirs_exist_ok=True)


def foreign_winners(stored):
    return [winner for winner in table.read_winners(stored / "winners.csv") if winner.target == MI300X]


def serves_rightly(winner):
    problem, generator = winner.problem, torch.Generator().manual_seed(0)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[problem.dtype]
    x, w = (torch.randint(-3, 4, (rows, problem.k), generator=generator) for rows in (problem.m, problem.n))
    operands = x.to(dtype), w.to(dtype)
    with kp.emulate("MI300X"):
        is_chosen = kp.explain(kp.gemm, *operands).kernel == winner.kernel
        return is_chosen and torch.equal(kp.gemm(*operands), (x @ w.T).to(dtype))


def test_the_store_and_the_table_hold_the_same_winners(stored):
    rows = table.read_winners(stored / "winners.csv")
    assert len(rows) == 15 and set(rows) == set(winners.everything())
    assert all(winners.lookup(row.target, row.problem) == row for row in rows)
    assert table.format_winners(rows) == (stored / "winners.csv").read_text()
    assert rows[1] == Winner(
        MI300X,
        Gemm(m=3, n=70, k=34, dtype="fp32"),
        "gemm.assembly_dots",
        "b7196564c656caa8",
        binary="304331315b71cb84",
        us=1.5,
        default_us=2.25,
        rivals="12e45678",
    )


def test_the_misses_keep_their_text_and_order(stored):
    assert list(map(str, misses.everything())) == list(json.loads((stored / "facts.json").read_text()))


def test_every_fact_that_manifests_and_packs_may_name_keeps_its_meaning(stored):
    for text, facts in json.loads((stored / "facts.json").read_text()).items():
        today = example_site(parse_problem(*text.split(maxsplit=1)), MI300X).facts
        assert {name: today.get(name) for name in facts} == facts, text


def test_the_manifests_keep_their_digests_and_their_winners_serve(stored):
    pytest.importorskip("rocm")
    digests = {name: digest(catalogue.find(name)) for name in kp.register(stored / "kernels")}
    assert digests == {winner.kernel: winner.digest for winner in foreign_winners(stored)}
    assert all(map(serves_rightly, foreign_winners(stored)))


@pytest.mark.parametrize("version", [kp.__version__, "9.9.0"])
def test_the_pack_serves_by_itself_in_any_later_release(stored, monkeypatch, version):
    pytest.importorskip("rocm")
    monkeypatch.setattr(kp, "__version__", version)
    (stored / "winners.sqlite").unlink()
    kp.load_pack(stored / "gfx942.pack", strict=True)
    binaries = [winner for winner in foreign_winners(stored) if winner.binary]
    assert len(binaries) == 3 and all(map(serves_rightly, binaries))


def test_every_kernel_of_the_pack_passes_the_gate(stored):
    pytest.importorskip("rocm")
    archive = Archive(stored / "gfx942.pack")
    assert verify.check(archive) == 27
    assert [result.verdict for result in verify.gate_all(archive, [MI300X])] == ["passed"] * 27


@pytest.mark.parametrize("store", [winners, misses])
def test_a_newer_database_is_refused_and_left_alone(stored, store):
    with contextlib.closing(sqlite3.connect(store.database.path)) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = store.database.path.read_bytes()
    misses.log(Gemm(m=1, n=2, k=3))
    with pytest.raises(KernelpoolError, match=f"{store.database.name} {NEWER}"):
        store.everything()
    assert store.database.path.read_bytes() == before


@pytest.mark.parametrize("arguments", [("winners", "import"), ("tune", "example", "-o")])
@pytest.mark.parametrize("columns", ["format,target,op,sizes,kernel,digest", "format,chip,op,sizes,a,b"])
def test_a_newer_table_is_refused_whatever_its_columns(stored, command, arguments, columns):
    (path := stored / "newer.csv").write_text(text := f"{columns}\n2,sm_90/H100/132,gemm,m=1 n=1 k=1,x,y\n")
    assert f"newer.csv:2 {NEWER}" in command(*arguments, path, fails=True).stderr
    assert path.read_text() == text


@pytest.mark.parametrize("name", ["dots.s", "two_steps.yaml"])
def test_a_newer_manifest_is_refused(stored, name):
    path = stored / "kernels" / name
    path.write_text(path.read_text().replace("kernelpool: 1", "kernelpool: 2"))
    with pytest.raises(KernelpoolError, match=rf"{name}:\d {NEWER}"):
        kp.register(path)


def test_a_newer_pack_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "newer.pack", "w") as pack:
        pack.writestr(INDEX, '{"format": 2, "anything": []}')
    with pytest.raises(KernelpoolError, match=f"newer.pack {NEWER}"):
        kp.load_pack(tmp_path / "newer.pack")
