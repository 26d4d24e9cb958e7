"""Times of peers that cannot be run here, read from a table that someone else measured."""

from dataclasses import dataclass
from pathlib import Path

from kernelpool.bench.measure import Measurement
from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem, parse_problem
from kernelpool.tables import parse_time, read_table

_COLUMNS = ("op", "sizes", "best_peer", "best_peer_us", "torch_peer", "torch_us")


@dataclass(frozen=True)
class Listed:
    best_peer: str
    best_peer_us: float
    torch_peer: str
    torch_us: float

    def best_us(self, measured: Measurement) -> float:
        """The listed best, scaled by how the listed torch peer ran here, or any faster peer that ran."""
        scale = measured.peers.get(self.torch_peer, self.torch_us) / self.torch_us
        return min([self.best_peer_us * scale, *measured.peers.values()])


def read_listed(path: Path) -> dict[Problem, Listed]:
    listed = {}
    for row in read_table(path, lambda columns: columns >= set(_COLUMNS), ", ".join(_COLUMNS)):
        op, sizes, best, best_us, peer, peer_us = (row.cells[name] for name in _COLUMNS)
        with row.naming_errors():
            times = parse_time("best_peer_us", best_us), parse_time("torch_us", peer_us)
            if not all(times):
                raise KernelpoolError("best_peer_us and torch_us must both be above 0")
            listed[parse_problem(op, sizes)] = Listed(best, times[0], peer, times[1])
    return listed
