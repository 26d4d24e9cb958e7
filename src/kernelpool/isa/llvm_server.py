"""LLVM in a process of its own, because it crashes on some invalid bytes and exits on some invalid sources.

This file runs as a script and answers requests on its standard streams. The process that is started only
loads the library; a fork of it does the work, so that a crash costs a new fork and not a new start.
"""

import ctypes
import mmap
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import msgpack

TRIPLE = b"amdgcn-amd-amdhsa"
SECONDS_PER_REQUEST = 300
MEMORY_BYTES = 8 << 30
LONGEST_INSTRUCTION = 20
LAST_SGPR, VCC, EXEC = 101, 106, 126
REMEMBERED_INSTRUCTIONS = 1 << 20
DIAGNOSTIC_HANDLER = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "CreateDisasmCPUFeatures": (c_void_p, c_char_p, c_char_p, c_char_p, c_void_p, c_int, c_void_p, c_void_p),
    "DisasmInstruction": (c_size_t, c_void_p, c_void_p, c_uint64, c_uint64, c_void_p, c_size_t),
    "GetTargetFromName": (c_void_p, c_char_p),
    "CreateTargetMachine": (c_void_p, c_void_p, c_char_p, c_char_p, c_char_p, c_int, c_int, c_int),
    "TargetMachineEmitToMemoryBuffer": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "ContextCreate": (c_void_p,),
    "ContextDispose": (None, c_void_p),
    "ContextSetDiagnosticHandler": (None, c_void_p, DIAGNOSTIC_HANDLER, c_void_p),
    "GetDiagInfoDescription": (c_char_p, c_void_p),
    "GetDiagInfoSeverity": (c_int, c_void_p),
    "CreateMemoryBufferWithMemoryRangeCopy": (c_void_p, c_char_p, c_size_t, c_char_p),
    "ParseIRInContext": (c_int, c_void_p, c_void_p, c_void_p, c_void_p),
    "SetModuleInlineAsm2": (None, c_void_p, c_char_p, c_size_t),
    "GetBufferStart": (c_void_p, c_void_p),
    "GetBufferSize": (c_size_t, c_void_p),
    "DisposeMemoryBuffer": (None, c_void_p),
}


def gfx9_encodings(window: bytes) -> Iterator[bytes]:
    """LLVM reads a 64-bit `v_cmpx` only if the pair of registers that it names is EXEC."""
    yield window
    if window[3] == 0xD0 and (window[0] == VCC or (window[0] < LAST_SGPR and window[0] % 2 == 0)):
        yield bytes([EXEC]) + window[1:]


def gfx12_encodings(window: bytes) -> Iterator[bytes]:
    """A GFX12 instruction, and then with its unused fields filled in the one way that LLVM reads."""
    yield window
    bits = int.from_bytes(window, "little")
    encoding, opcode, source2 = window[3], window[2], bits >> 50 & 0x1FF
    if encoding in (0xCC, 0xD4, 0xD5, 0xD6, 0xD7) and source2 in (0x80, 0x100):  # VOP3P and VOP3
        bits ^= source2 << 50
    if (encoding, opcode) == (0xCC, 0x88):  # v_wmma_f32_32x16x128_f4
        bits |= 1 << 14
    if encoding == 0xCC and opcode in (0x35, 0x3A) and window[10:12] == b"\x88\xcc":  # the same, with scales
        bits |= 1 << 64 + 14
    if (encoding, opcode) == (0xD0, 0x31):  # tensor loads and stores
        bits |= 1 << 22 | 1
    yield bits.to_bytes(len(window), "little")
    if 0xD4 <= encoding <= 0xD7 and bits >> 41 & 0x1FF == 0x80:  # an unused second source too
        yield (bits ^ 0x80 << 41).to_bytes(len(window), "little")


class Llvm:
    def __init__(self, path: str) -> None:
        self.c = ctypes.CDLL(path)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(self.c, f"LLVM{name}")
            function.restype, function.argtypes = result, arguments
        for part in ("TargetInfo", "Target", "TargetMC", "AsmParser", "AsmPrinter", "Disassembler"):
            getattr(self.c, f"LLVMInitializeAMDGPU{part}")()
        # Shared with the forks, so that it still says where the decoder was after a crash.
        self.position = c_uint64.from_buffer(mmap.mmap(-1, 8))
        self.busy = c_int.from_buffer(mmap.mmap(-1, 4))
        self.disassembler = cache(self._disassembler)
        self.machine = cache(self._machine)

    def _disassembler(self, arch: str, features: str) -> tuple[int, dict[bytes, tuple[int, str]]]:
        handle = self.c.LLVMCreateDisasmCPUFeatures(
            TRIPLE, arch.encode(), features.encode(), None, 0, None, None
        )
        return handle, {}

    def _machine(self, arch: str, features: str) -> int:
        target = self.c.LLVMGetTargetFromName(b"amdgcn")
        return self.c.LLVMCreateTargetMachine(target, TRIPLE, arch.encode(), features.encode(), 0, 0, 0)

    def decode(self, arch: str, features: str, code: bytes) -> list[tuple[int, str]]:
        """The size and text of each instruction. A word that is not one has no text."""
        handle, seen = self.disassembler(arch, features)
        if len(seen) > REMEMBERED_INSTRUCTIONS:
            seen.clear()
        output = ctypes.create_string_buffer(512)
        decoded, offset = [], 0
        while offset < len(code):
            entry = seen.get(code[offset : offset + 8]) or seen.get(code[offset : offset + 4])
            entry = entry or seen.get(code[offset : offset + 12]) or seen.get(code[offset : offset + 16])
            if entry is None:
                self.position.value = offset
                # LLVM reads past the end of a cut-off instruction.
                window = code[offset : offset + LONGEST_INSTRUCTION].ljust(LONGEST_INSTRUCTION, b"\0")
                variants = gfx12_encodings(window) if arch.startswith("gfx12") else gfx9_encodings(window)
                for variant in variants:
                    size = self.c.LLVMDisasmInstruction(handle, variant, len(variant), 0, output, 512)
                    if size and b"_ld_scale" not in output.value:
                        break
                if 0 < size <= len(code) - offset:
                    text = output.value.decode(errors="replace").strip()
                    if variant[0] == EXEC != window[0]:
                        pair = "vcc" if window[0] == VCC else f"s[{window[0]}:{window[0] + 1}]"
                        text = text.replace("exec", pair, 1)
                    entry = size, text
                    # This one is also the first half of a longer instruction.
                    if "_ld_scale" not in entry[1]:
                        seen[code[offset : offset + size]] = entry
                else:
                    entry = min(4, len(code) - offset), ""
            decoded.append(entry)
            offset += entry[0]
        return decoded

    def assemble(self, arch: str, features: str, version: int, source: bytes) -> tuple[bytes, list[str]]:
        """An object file and the errors. The C API assembles only as a module's inline assembly."""
        errors = []

        @DIAGNOSTIC_HANDLER
        def collect(diagnostic: int, _: int) -> None:
            if self.c.LLVMGetDiagInfoSeverity(diagnostic) == 0:
                errors.append(self.c.LLVMGetDiagInfoDescription(diagnostic).decode(errors="replace"))

        context = self.c.LLVMContextCreate()
        self.c.LLVMContextSetDiagnosticHandler(context, collect, None)
        ir = b'target triple = "%b"\n!llvm.module.flags = !{!0}\n' % TRIPLE
        ir += b'!0 = !{i32 1, !"amdhsa_code_object_version", i32 %d}' % (version * 100)
        module, output, message = c_void_p(), c_void_p(), c_char_p()
        buffer = self.c.LLVMCreateMemoryBufferWithMemoryRangeCopy(ir, len(ir), b"")
        self.c.LLVMParseIRInContext(context, buffer, byref(module), byref(message))
        self.c.LLVMSetModuleInlineAsm2(module, source, len(source))
        machine = self.machine(arch, features)
        self.c.LLVMTargetMachineEmitToMemoryBuffer(machine, module, 1, byref(message), byref(output))
        data = ctypes.string_at(self.c.LLVMGetBufferStart(output), self.c.LLVMGetBufferSize(output))
        self.c.LLVMDisposeMemoryBuffer(output)
        self.c.LLVMContextDispose(context)
        return data, errors


def answer(llvm: Llvm, requests: Connection, replies: Connection) -> None:
    while True:
        try:
            method, *arguments = msgpack.unpackb(requests.recv_bytes())
        except EOFError:
            return
        llvm.busy.value = True
        signal.alarm(SECONDS_PER_REQUEST)
        result = getattr(llvm, method)(*arguments)
        reply = msgpack.packb({"result": result})
        signal.alarm(0)
        llvm.busy.value = False
        replies.send_bytes(reply)


def main(library: str) -> None:
    requests, replies = Connection(os.dup(0)), Connection(os.dup(1))
    llvm = Llvm(library)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    while True:
        with tempfile.TemporaryFile() as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            if os.fork() == 0:
                answer(llvm, requests, replies)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.wait()[1])
            if status == 0:
                return
            log.seek(0)
            cause = log.readline(500).decode(errors="replace").strip() or signal.strsignal(abs(status))
        if llvm.busy.value:  # or else nobody is waiting, and the next request would get this reply
            llvm.busy.value = False
            replies.send_bytes(msgpack.packb({"crash": cause, "position": llvm.position.value}))


if __name__ == "__main__":
    main(sys.argv[1])
