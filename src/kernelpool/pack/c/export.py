"""Puts the header and the source together."""

from collections.abc import Callable, Sequence
from importlib import resources
from string import Template

from kernelpool import __version__
from kernelpool.errors import ManifestError
from kernelpool.manifest.matcher import MOST_KEPT_ZERO_BYTES
from kernelpool.manifest.model import BUILT_IN
from kernelpool.pack.c.expressions import string_of
from kernelpool.pack.c.launches import Codes, kernel_function
from kernelpool.pack.c.problems import Interface, word_constant
from kernelpool.pack.targets import targets_in
from kernelpool.problem import problem_type
from kernelpool.store.archive import KEY_PRIME, Archive, PackError, Table, code_of
from kernelpool.store.winners import NEARBY_FACTOR
from kernelpool.target import vendor_of

HEADER, SOURCE = "kernelpool.h", "kernelpool.c"
_DRIVERS = {"nvidia": "cuda.in", "amd": "hip.in"}


def export(
    archive: Archive,
    targets: Sequence[str] = (),
    ops: Sequence[str] = (),
    note: Callable[[str], None] = print,
) -> dict[str, str]:
    """The text of each file, by its name. With no `targets` or `ops`, for all that the pack has."""
    archs, tables = list(dict.fromkeys(t.arch for t in targets_in(archive, targets))), archive.index.tables
    if len(vendors := {vendor_of(arch) for arch in archs}) != 1 or not vendors <= _DRIVERS.keys():
        raise PackError(f"{archive.path} has {', '.join(archs)}: pick those of one vendor with --target")
    ops = [problem_type(op).op for op in ops]
    present = sorted({op for arch in archs for op in tables[arch]})
    if absent := [op for op in ops if op not in present]:
        raise PackError(f"{archive.path} has no kernels for {absent[0]}; it has {', '.join(present)}")
    interfaces, codes, parts = [Interface(op) for op in present if op in (ops or present)], Codes(), []
    for interface in interfaces:
        found = (archive.table(arch, interface.op) for arch in archs)
        texts, entries = zip(
            *(_table(table, f"{interface.op}_{i}", interface, codes, note) for i, table in enumerate(found)),
            strict=True,
        )
        array = f"static const kp_table {interface.op}_tables[] = {{{', '.join(entries)}}};"
        parts += [interface.facts(), *texts, array, "", interface.definitions()]
    words = sorted({word for i in interfaces for words in i.kind.choices.values() for word in words})
    values = {
        "version": __version__,
        "words": "\n".join(f"#define {word_constant(word)} {code_of(word)}u" for word in words),
        "declarations": "\n".join(interface.declarations() for interface in interfaces),
        "driver": _template(_DRIVERS[vendors.pop()]),
        "archs": ", ".join(string_of(arch.encode()) for arch in archs),
        "codes": codes.definitions(),
        "ops": "\n".join(parts),
        "key_prime": KEY_PRIME,
        "nearby_factor": NEARBY_FACTOR,
        "kept_bytes": MOST_KEPT_ZERO_BYTES,
    }
    return {name: Template(_template(f"{name}.in")).substitute(values) for name in (HEADER, SOURCE)}


def _table(
    table: Table | None, prefix: str, interface: Interface, codes: Codes, note: Callable[[str], None]
) -> tuple[str, str]:
    """The definitions of the kernels, rows and rules, and the initialiser of their `kp_table`."""
    if table is None:
        return "", "{NULL, 0, NULL, 0}"
    scope, texts = interface.scope(arch=table.arch, vendor=vendor_of(table.arch)), []
    symbols: dict[str, str] = {}
    rows = [(key, row) for key in sorted(table.keys) for row in table.rows(key)]
    # A foreign kernel that has won nothing is there to be raced, which C does not do.
    served = [
        (key, row, name)
        for key, row in rows
        for name in row.kernels
        if name in table and (row.is_winner or table.listing(name).origin == BUILT_IN)
    ]
    used = {*(name for _, _, name in served), *(rule.kernel for rule in table.rules)}
    for name in (name for name in table.names if name in used):
        kernel, symbol = table.kernel(name), f"{prefix}_kernel_{len(symbols)}"
        try:
            if kernel.atomics:
                raise ManifestError("it has floating-point atomics")
            texts.append(kernel_function(symbol, kernel, interface, scope, codes))
            symbols[name] = symbol
        except ManifestError as error:
            note(f"left out {name} for {table.arch}: {error}")
    listed = [
        f"{{0x{int(key, 16):x}ULL, {row.size}, {row.cus}, {row.is_winner:d}, "
        f"{table.kernel(name).is_built_in:d}, {symbols[name]}}}"
        for key, row, name in served
        if name in symbols
    ]
    general = [f"{{{rule.most}, {symbols[rule.kernel]}}}" for rule in table.rules if rule.kernel in symbols]
    entry = []
    for kind, items in (("row", listed), ("rule", general)):
        if items:
            lines = "".join(f"    {item},\n" for item in items)
            texts.append(f"static const kp_{kind} {prefix}_{kind}s[] = {{\n{lines}}};")
        entry.append(f"{prefix}_{kind}s, {len(items)}" if items else "NULL, 0")
    return "\n".join(texts), f"{{{', '.join(entry)}}}"


def _template(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()
