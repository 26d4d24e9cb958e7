"""Shape sources: tables, logs, graphs and model configs all become Problems. Nothing here imports torch."""

from kernelpool.shapes.found import ShapeList
from kernelpool.shapes.sources import format_problems, read_problems

__all__ = ["ShapeList", "format_problems", "read_problems"]
