"""Calls into LLVM, which runs in the process of `llvm_server`."""

import atexit
import importlib.util
import os
import subprocess
import sys
import threading
from functools import cache
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import msgpack

from kernelpool.errors import KernelpoolError
from kernelpool.isa.targets import Dialect


class LlvmCrash(KernelpoolError):
    def __init__(self, cause: str, position: int) -> None:
        super().__init__(cause, position)
        self.cause, self.position = cause, position

    def __str__(self) -> str:
        return f"LLVM stopped: {self.cause}"


def _library() -> Path:
    # Found, not imported: the package's own bindings take longer to load than most commands take to run.
    package = importlib.util.find_spec("rocm")
    for folder in (package and package.submodule_search_locations) or ():
        if (path := Path(folder, "llvm", "librocmllvm.so")).exists():
            return path
    raise KernelpoolError("AMD instructions need rocm-llvm-python, which the `isa` extra installs")


class _Server:
    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("llvm_server.py")), str(_library())]
        self._connection, theirs = Pipe()
        with theirs:
            # In its own session, so that Ctrl-C reaches only the caller.
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True
            )
        self._lock = threading.Lock()
        atexit.register(self.close)

    def call(self, *request: object) -> Any:
        with self._lock:
            try:
                self._connection.send_bytes(msgpack.packb(request))
                reply = msgpack.unpackb(self._connection.recv_bytes(), use_list=False)
            except BaseException as error:
                # A reply that was never read would be taken for the answer to the next request.
                self._connection.close()
                _server.cache_clear()
                if isinstance(error, EOFError | OSError):
                    raise KernelpoolError("the process that runs LLVM ended unexpectedly") from None
                raise
        if "crash" in reply:
            raise LlvmCrash(reply["crash"], reply["position"])
        return reply["result"]

    def disown(self) -> None:
        atexit.unregister(self.close)
        self._connection.close()

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            self._process.wait()


@cache
def _server() -> _Server:
    return _Server()


def _leave_the_server_to_the_parent() -> None:
    if _server.cache_info().currsize:
        _server().disown()
        _server.cache_clear()


os.register_at_fork(after_in_child=_leave_the_server_to_the_parent)


def decode(code: bytes, dialect: Dialect) -> list[tuple[int, str]]:
    """The size and text of each instruction. A word that LLVM rejects, or crashes on, has no text."""
    decoded: list[tuple[int, str]] = []
    while code:
        try:
            return [*decoded, *_server().call("decode", dialect.arch, dialect.features, code)]
        except LlvmCrash as crash:
            word = code[crash.position : crash.position + 4]
            decoded += [*decode(code[: crash.position], dialect), (len(word), "")]
            code = code[crash.position + 4 :]
    return decoded


def assemble(source: str, dialect: Dialect) -> tuple[bytes, tuple[str, ...]]:
    """An object file, which means nothing if there are errors, and the errors as LLVM words them."""
    return _server().call("assemble", dialect.arch, dialect.features, dialect.version, source.encode())
