import gzip
import json
import random
import sqlite3

import pytest
from isa.isa_samples import kernel_around

from kernelpool.errors import KernelpoolError
from kernelpool.isa import codeobject
from kernelpool.profiles import thread_trace
from kernelpool.profiles.dispatches import read_durations
from kernelpool.profiles.summary import compare, summarize

GEMM = "void gemm<128, 64>(float*, int)"
NANOSECONDS = [(GEMM, 9000), ("norm", 500), (GEMM, 2000), (GEMM, 3000), (GEMM, 4000), (GEMM, 1000)]
START = 1_700_000_000_000_000_001  # more digits than a float keeps


def write_csv(path, header="Kind,Agent_Id,Kernel_Name,Start_Timestamp,End_Timestamp"):
    rows = (f'"KERNEL_DISPATCH","Agent 2","{name}",{START},{START + time}' for name, time in NANOSECONDS)
    path.write_text("\n".join([header, *rows]))


def write_database(path):
    database = sqlite3.connect(path)
    database.execute("CREATE TABLE dispatch_3f2a (name, start, stop)")
    database.execute("CREATE VIEW kernels AS SELECT name, stop - start AS duration FROM dispatch_3f2a")
    database.executemany(
        "INSERT INTO dispatch_3f2a VALUES (?, ?, ?)", [(n, START, START + t) for n, t in NANOSECONDS]
    )
    database.commit()
    database.close()


def write_trace(path, pack=bytes):
    events = [{"ph": "X", "cat": "kernel", "name": name, "dur": time / 1000} for name, time in NANOSECONDS]
    events += [{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "dur": 70}, {"ph": "f", "cat": "ac2g"}]
    path.write_bytes(pack(json.dumps({"traceEvents": events}).encode()))


WRITERS = {
    "csv": write_csv,
    "csv from rocpd": lambda path: write_csv(path, "Guid,agent_id,KERNEL_NAME,Start_timestamp,end_Timestamp"),
    "database": write_database,
    "trace": write_trace,
    "compressed trace": lambda path: write_trace(path, gzip.compress),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_figures(tmp_path, kind):
    WRITERS[kind](path := tmp_path / "run #1?")
    gemm, norm = summarize(read_durations(path))
    assert (gemm.kernel, gemm.count, gemm.total_us, gemm.median_us, gemm.spread_us) == (GEMM, 5, 19, 3, 2)
    assert (norm.count, norm.median_us, norm.spread_us, norm.share) == (1, 0.5, 0, 0.5 / 19.5)


@pytest.mark.parametrize("kind", WRITERS)
def test_damage_gives_an_error_that_names_the_file(tmp_path, kind):
    WRITERS[kind](path := tmp_path / "profile")
    whole, generator, refused = path.read_bytes(), random.Random(kind), 0
    places = [index for index, byte in enumerate(whole) if byte]
    for trial in range(200):
        copy = bytearray(whole[: generator.choice(places) + 1] if trial % 4 == 0 else whole)
        copy[min(generator.choice(places), len(copy) - 1)] = generator.randrange(256)
        path.write_bytes(copy)
        try:
            summarize(read_durations(path))
        except KernelpoolError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused


def test_a_view_that_never_ends_is_stopped(tmp_path):
    database = sqlite3.connect(tmp_path / "endless.db")
    database.execute(
        "CREATE VIEW kernels AS WITH RECURSIVE t(name, duration) AS "
        "(SELECT 'k', 1 UNION ALL SELECT name, duration FROM t) SELECT * FROM t"
    )
    database.close()
    with pytest.raises(KernelpoolError, match="interrupted"):
        read_durations(tmp_path / "endless.db")


def test_comparison():
    before = summarize({"a": [10, 10, 11], "b": [5, 7, 9], "gone": [1]})
    after = summarize({"a": [5, 5, 5], "b": [6, 8, 10], "new": [1]})
    assert {each.kernel: (each.speedup, each.verdict) for each in compare(before, after)} == {
        "a": (2, "faster"),
        "b": (7 / 8, "within spread"),
        "gone": (None, "only before"),
        "new": (None, "only after"),
    }


def test_the_command_compares_two_formats(tmp_path, command):
    write_csv(tmp_path / "a.csv")
    write_trace(tmp_path / "b.json")
    assert f"within spread  {GEMM}" in command("profile", tmp_path / "a.csv", tmp_path / "b.json").stdout


def test_stalls_stand_beside_their_instructions(tmp_path):
    binary = codeobject.parse(kernel_around("ds_read_b32 v1, v0\ns_waitcnt lgkmcnt(0)"))
    entry, path = binary.kernels["k"].entry, tmp_path / "stats_ui_output.csv"
    path.write_text(
        "CodeObj,Vaddr,Instruction,Hitcount,Latency,Stall,Idle,Source\n"
        f'1,{entry},"v_mov_b32_e32 v0, 1",4,16,999,0,\n2,{entry},; k,0,0,0,0,\n'
        f'2,{entry},"ds_read_b32 v1, v0",4,40,25,0,\n2,{entry + 8},s_waitcnt lgkmcnt(0),4,90,75,3,\n'
    )
    samples = thread_trace.read_samples(path)
    lines = thread_trace.annotate(samples, binary, "k.co").split("\n")
    assert [line.split()[0] for line in lines if "stall  75.0%" in line] == ["s_waitcnt"]
    with pytest.raises(KernelpoolError, match="not those of the trace"):
        thread_trace.annotate(samples, codeobject.parse(kernel_around("s_nop 0")), "other.co")


@pytest.mark.gpu
def test_a_real_torch_trace(tmp_path):
    import torch

    x = torch.ones(1 << 20, device="cuda")
    with torch.profiler.profile() as profiler:
        for _ in range(3):
            x.sin_()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    [summary] = summarize(read_durations(tmp_path / "trace.json"))
    assert summary.count == 3 and "sin" in summary.kernel
