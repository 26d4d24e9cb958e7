"""Where state lives."""

import os
from pathlib import Path

import platformdirs

BUNDLED = Path(__file__).parent / "data"


def home() -> Path:
    return Path(os.environ.get("KERNELPOOL_HOME") or platformdirs.user_cache_dir("kernelpool"))
