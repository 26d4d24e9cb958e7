"""The shape lists that come with the package, by name."""

import functools
import tomllib
from pathlib import Path
from typing import Any

from kernelpool.home import BUNDLED


def tables() -> dict[str, Path]:
    return {name: path for name in ("example", "suite") if (path := BUNDLED / f"{name}.csv").exists()}


@functools.cache
def models() -> dict[str, dict[str, Any]]:
    """Each model's config."""
    configs: dict[str, dict[str, Any]] = {}
    for name, entry in tomllib.loads((BUNDLED / "shapes" / "models.toml").read_text()).items():
        configs[name] = {**configs[entry.pop("base")], **entry} if "base" in entry else entry
    return configs
