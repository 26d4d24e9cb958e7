import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from kernelpool.store import winners

pytest.importorskip("ray")

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its address by connecting a socket to 8.8.8.8
    "RAY_AUTH_MODE": "token",
    "OMP_WAIT_POLICY": "PASSIVE",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        # Ray's sockets lie under this folder, and need a shorter path than pytest's.
        ours = {
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory()),
            "HOME": tmp_path,  # where Ray keeps the cluster's token
            "KERNELPOOL_HOME": tmp_path / "head",
        }
        for name, value in {**ENVIRONMENT, **ours, "PYTHONPATH": os.pathsep.join(sys.path)}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):  # so that Ray's count of CPUs makes the target
            monkeypatch.delenv(name, raising=False)

        def run(*arguments):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            return stack.enter_context(subprocess.Popen([sys.executable, *map(str, arguments)], **pipes))

        def start(cpus, count):
            cluster = run(Path(__file__).with_name("two_nodes.py"), tmp_path, *cpus)
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            (tmp_path / "bf16.csv").write_text("M,N,K\n" + "".join(f"{m + 1},64,64\n" for m in range(count)))
            return cluster, run("-m", "kernelpool", "tune", tmp_path / "bf16.csv", "--ray", address, "--json")

        yield start


def kill_a_node_midway(cluster, tuner):
    """It has one CPU. A target with two may by then have finished nothing, or everything."""
    while not any(str(winner.target).endswith("/1") for winner in winners.everything()):
        assert tuner.poll() is None
        time.sleep(0.05)
    finished = winners.everything()
    tuner.send_signal(signal.SIGSTOP)  # so that work is left, however fast this machine is
    print(file=cluster.stdin)
    assert cluster.stdout.readline() == "killed\n"
    tuner.send_signal(signal.SIGCONT)
    return finished


def test_an_address_where_nothing_listens_is_refused(start, command):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        done = command("tune", "example", "--ray", f"127.0.0.1:{silent.getsockname()[1]}", fails=True)
    assert "cannot join the Ray cluster" in done.stderr


def test_a_lost_nodes_work_goes_to_another(start, capfd):
    cluster, tuner = start(cpus=(1, 1), count=30)
    finished = kill_a_node_midway(cluster, tuner)
    rows = json.load(tuner.stdout)
    assert (tuner.wait(), {row["status"] for row in rows}) == (0, {"tuned"})
    assert "was lost" in capfd.readouterr().err
    assert len(winners.everything()) == 30
    assert set(finished) < set(winners.everything())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two targets need two cores")
def test_each_target_gets_each_problem_and_losing_one_keeps_what_was_finished(start, tmp_path):
    cluster, tuner = start(cpus=(2, 1), count=50)
    finished = kill_a_node_midway(cluster, tuner)
    rows = json.load(tuner.stdout)
    lost = [row for row in rows if row["status"] != "tuned"]
    assert (tuner.wait(), len({(row["target"], row["sizes"]) for row in rows})) == (1, 100)
    assert lost
    assert all(row["target"].endswith("/1") and "was lost" in row["status"] for row in lost)
    assert len(winners.everything()) == len(rows) - len(lost)
    assert set(finished) <= set(winners.everything())
    assert [path.parent.name for path in tmp_path.rglob("*.sqlite")] == ["head"]
