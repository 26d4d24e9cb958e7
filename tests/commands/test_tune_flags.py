"""Races are scripted, so that what is recorded does not depend on any clock."""

import dataclasses
import json
import os
import signal
import threading

import pytest
import torch
from typer.testing import CliRunner

from kernelpool.build import digest
from kernelpool.cli import application
from kernelpool.errors import KernelpoolError
from kernelpool.ops.schemas.gemm import Gemm
from kernelpool.runtime import catalogue
from kernelpool.runtime.device import device_at
from kernelpool.store import misses, table, winners
from kernelpool.store.winners import Winner
from kernelpool.target import Target
from kernelpool.tuner import racer, session
from kernelpool.tuner.race import Outcome, Trial, decide

CPU = device_at(torch.device("cpu"))
SMALL, LARGE = Gemm(m=1, n=8, k=32), Gemm(m=64, n=8, k=32)
VENDOR, WIDENED = "gemm.vendor", "gemm.widened"


@pytest.fixture
def times(monkeypatch):
    """The microseconds of `gemm.widened` by problem, or None for a wrong result. The default takes 100."""
    times = {SMALL: 90.0, LARGE: 98.0}

    def race(self, job):
        scripted = {name: times[job.problem] if name == WIDENED else 100.0 for name in job.entrants}
        trials = {name: Trial("passed" if us else "wrong", us) for name, us in scripted.items()}
        finals = [{name: us for name, us in scripted.items() if us}]
        return Outcome(trials, decide(finals, job.incumbent, job.margin), finals)

    monkeypatch.setattr(racer.LocalRacer, "race", race)
    monkeypatch.setattr(racer, "best_devices", lambda: [CPU])
    return times


@pytest.fixture
def shapes(tmp_path):
    (tmp_path / "bf16_untuned_gemm.csv").write_text("M,N,K\n1,8,32\n64,8,32\n")
    return tmp_path / "bf16_untuned_gemm.csv"


def run(*arguments, error=None):
    done = CliRunner().invoke(application(), list(map(str, arguments)))
    if error:
        assert isinstance(done.exception, KernelpoolError)
        assert error in str(done.exception)
    else:
        assert done.exit_code == 0, done.exception
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def stored():
    return {winner.problem: winner.kernel for winner in winners.everything()}


def winner(problem, kernel, **details):
    return dataclasses.replace(Winner(CPU.target, problem, kernel, digest(catalogue.find(kernel))), **details)


def test_compare_records_nothing_until_told_and_then_only_what_improved(times, shapes):
    rows = run("tune", "-i", shapes, "--compare", "--json")
    assert [(row["before_us"], round(row["improvement_pct"])) for row in rows] == [(100, 10), (100, 0)]
    assert stored() == {}
    run("tune", "-i", shapes, "--compare", "--update_improved", "--min_improvement_pct", 11)
    assert stored() == {}
    assert "before_us" in run("tune", "-i", shapes, "--compare", "--update_improved")
    assert stored() == {SMALL: WIDENED}
    run("tune", "-i", shapes, "--compare", "--update_improved", "--min_improvement_pct", 1)
    assert stored() == {SMALL: WIDENED, LARGE: WIDENED}
    run("tune", "-i", shapes, "--update_improved", error="needs --compare")


def test_the_output_table_keeps_its_other_rows(times, shapes, tmp_path):
    other = winner(SMALL, VENDOR, target=Target("gfx942", "MI300X", 304))
    table.update(tmp_path / "out.csv", [other, winner(SMALL, VENDOR, us=1.0)])
    run("tune", shapes, "-o", tmp_path / "out.csv")
    assert set(table.read_winners(tmp_path / "out.csv")) == {other, *winners.everything()}
    assert stored() == {SMALL: WIDENED, LARGE: VENDOR}


def test_a_file_of_another_kind_is_never_overwritten(times, shapes):
    before = shapes.read_text()
    run("tune", shapes, "-o", shapes, error="no header line with format")
    assert (shapes.read_text(), stored()) == (before, {})


def test_misses_are_a_shape_source(times):
    assert run("tune", "--missed", "--json") == []
    misses.log(SMALL)
    assert run("shapes", "missed") == "op,sizes\ngemm,m=1 n=8 k=32\n"
    run("tune", "--missed")
    assert stored() == {SMALL: WIDENED}


def test_run_config_times_without_tuning(shapes):
    assert len(run("tune", "--run_config", shapes, "--json")["rows"]) == 2
    assert stored() == {}


def test_every_device_races_at_once_unless_mp_says_fewer(times, shapes, monkeypatch):
    scripted, both, racers = racer.LocalRacer.race, threading.Barrier(2), set()

    def race(self, job):
        racers.add(self)
        both.wait(60)
        return scripted(self, job)

    monkeypatch.setattr(racer, "best_devices", lambda: [CPU, CPU])
    monkeypatch.setattr(racer.LocalRacer, "race", race)
    run("tune", shapes)
    assert len(racers) == 2
    both, racers = threading.Barrier(1), set()
    run("tune", shapes, "--all", "--mp", 1)
    assert len(racers) == 1


def test_a_worker_killed_midway_loses_no_result():
    problems, local = [Gemm(m=m, n=8, k=32) for m in range(1, 5)], racer.LocalRacer(CPU)

    def save_and_kill(found):
        winners.record([found])
        os.kill(local._worker._pid, signal.SIGKILL)

    results = list(session.tune(problems, [local], save=save_and_kill))
    local.close()
    assert [result.status for result in results] == ["tuned"] * 4
    assert set(stored()) == set(problems)


def test_check_flags_the_stale_the_wrong_and_the_beaten(times):
    sizes = [Gemm(m=m, n=8, k=32) for m in range(1, 7)]
    times |= dict(zip(sizes, (50.0, 102.0, 110.0, None), strict=False))
    elsewhere = winner(sizes[5], VENDOR, target=Target("sm_90", "H100", 132))
    records = [
        *(winner(size, WIDENED) for size in sizes[:4]),
        winner(sizes[4], VENDOR, digest="0"),
        elsewhere,
    ]
    winners.record(records)
    rows = run("winners", "check", "--json", error="3 of 6")
    states = ["sound", "sound", "no longer wins", "wrong: ", "the kernel has changed", "sound, not timed"]
    assert [row["state"] for row in rows] == states
    assert (rows[2]["us_now"], rows[2]["default_us_now"]) == (110, 100)
    assert winners.everything() == records
    run("winners", "check", "--no-timing", error="1 of 6")


@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_tables_merge_to_the_fastest_sound_row(tmp_path, order):
    kept = [winner(SMALL, WIDENED, us=2.0), winner(LARGE, VENDOR, us=9.0)]
    beaten = [winner(SMALL, VENDOR, us=3.0), winner(LARGE, WIDENED, us=1.0, digest="0")]
    paths = [tmp_path / f"{name}.csv" for name in "abc"]
    for path, rows in zip(paths, (kept, beaten, [winner(SMALL, VENDOR)]), strict=True):
        table.update(path, rows)
    before = [path.read_bytes() for path in paths]
    run("winners", "import", *paths[::order])
    assert winners.everything() == kept
    assert [path.read_bytes() for path in paths] == before
