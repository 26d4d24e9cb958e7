"""Processes that may crash or hang without harm to the caller.

They are forked from a nursery that has imported torch but touched no GPU, so a new one costs little.
`multiprocessing` is not used to start them, since it would run the user's script again in each.
"""

import contextlib
import ctypes
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from kernelpool.errors import KernelpoolError

_START_SECONDS = 300
_IDLE_SECONDS = 60  # then a worker ends, and gives back its GPU memory
_PR_SET_PDEATHSIG = 1
_nursery: dict[int, tuple[socket.socket, subprocess.Popen[bytes]]] = {}  # by the process that started it
_nursery_lock = threading.Lock()


class WorkerLost(KernelpoolError):
    def __init__(self, cause: str, stage: str = "") -> None:
        super().__init__(cause)
        self.stage = stage  # what the worker last reported


class Worker:
    """Starts when first needed, and again after it is lost."""

    def __init__(self) -> None:
        self._connection: Connection | None = None
        self._pid, self._last_used = 0, 0.0

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float) -> Any:
        """`function(*arguments, report)` in the worker. Each `report(stage)` starts the time limit afresh."""
        if time.monotonic() - self._last_used > _IDLE_SECONDS / 2:
            self.close()
        connection, stage = self._connection or self._start(), ""
        try:
            connection.send_bytes(cloudpickle.dumps((function, arguments)))
            while connection.poll(seconds):
                kind, value = connection.recv()
                if kind == "result":
                    self._last_used = time.monotonic()
                    return value
                if kind == "error":
                    raise WorkerLost(value, stage)
                stage = value
            raise WorkerLost(f"ran past the limit of {seconds:g} s", stage)
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | OSError):
                raise WorkerLost("crashed", stage) from None
            raise

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            with contextlib.suppress(OSError):
                # Once it has ended, which shows as something to read, its pid may be another process's.
                if not connection.poll():
                    os.kill(self._pid, signal.SIGKILL)
            connection.close()

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(start_nursery(), [b"."], [theirs.fileno()])
        connection = Connection(ours.detach())
        try:
            connection.send((dict(os.environ), sys.path, Path.cwd()))
            if not connection.poll(_START_SECONDS):
                raise EOFError
            self._pid, self._connection = connection.recv(), connection
        except (EOFError, OSError):
            raise WorkerLost("a worker process could not start") from None
        return connection


def start_nursery() -> socket.socket:
    with _nursery_lock:
        if os.getpid() not in _nursery or _nursery[os.getpid()][1].poll() is not None:
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,  # what a candidate prints must not mix with a command's data
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    start_new_session=True,
                )
            _nursery[os.getpid()] = ours, process
        return _nursery[os.getpid()][0]


def _run_nursery(channel: socket.socket) -> None:
    importlib.import_module("kernelpool.tuner.race")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        if os.fork() == 0:
            try:
                channel.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                os.set_inheritable(descriptors[0], False)
                _serve(Connection(descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os._exit(0)


def _serve(connection: Connection) -> None:
    environment, sys.path[:], folder = connection.recv()
    os.environ.clear()
    os.environ.update({**environment, "KERNELPOOL_TUNE": "0"})  # a candidate may itself call an op
    os.chdir(folder)
    importlib.invalidate_caches()
    connection.send(os.getpid())
    while connection.poll(_IDLE_SECONDS):
        request = connection.recv_bytes()
        try:
            function, arguments = cloudpickle.loads(request)
            connection.send(("result", function(*arguments, lambda stage: connection.send(("stage", stage)))))
        except Exception as error:
            known = isinstance(error, KernelpoolError)
            connection.send(("error", str(error) if known else f"{type(error).__name__}: {error}"))
            return


if __name__ == "__main__":
    _run_nursery(socket.socket(fileno=int(sys.argv[1])))
