"""`kernelpool info`."""

import platform
import shutil
from importlib import import_module, util

import typer

from kernelpool import __version__
from kernelpool.cli._output import JsonFlag, print_json, print_table
from kernelpool.home import home

app = typer.Typer()


@app.command(epilog="Example: kernelpool info --json")
def info(as_json: JsonFlag = False) -> None:
    """Show each device's identity, the toolchain, and where state lives."""
    import torch

    from kernelpool.runtime.device import best_devices
    from kernelpool.store import misses, winners

    facts = {
        **{str(d.place): f"{d.target}" + f", e4m3 as {d.target.fp8}" * d.is_gpu for d in best_devices()},
        "kernelpool": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "triton": import_module("triton").__version__ if util.find_spec("triton") else None,
        **{compiler: shutil.which(compiler) for compiler in ("nvcc", "hipcc")},
        "home": str(home()),
        "winners": winners.database.count("winners"),
        "missed": misses.database.count("missed"),
    }
    if as_json:
        print_json(facts)
    else:
        print_table(["what", "value"], facts.items())
