"""GPU operators for PyTorch: every kernel competes, the fastest one proven right serves."""

import importlib
from typing import Any

from kernelpool import ops

__version__ = "0.1.0"

# Imported on first use, so that `import kernelpool` loads neither torch nor a GPU driver.
_MODULES = {
    **{name: f"ops.{module}" for name, module in ops.PUBLIC.items()},
    "explain": "dispatch.explain",
    "force": "dispatch.modes",
    "tuning": "dispatch.modes",
    "allow_atomics": "dispatch.modes",
    "emulate": "emulator",
    "register": "foreign",
    "load_pack": "pack",
    "optimize": "models",
    "KernelpoolError": "errors",
    "KernelpoolWarning": "errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
