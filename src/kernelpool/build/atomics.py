"""The instruction scan behind a manifest's `atomics` claim."""

import re

_FLOAT_ATOMIC = re.compile(
    r"\b(atom|red|cp\.reduce)\.\S*add\S*\.b?f(16|32|64)"  # PTX
    r"|\b(ATOM[GS]?|REDG?|UBLKRED|UTMAREDG)\.\S*ADD\S*\.B?F(16|32|64)"  # SASS
    r"|\b(\w+_atomic|ds)_(pk_)?add(_rtn)?_b?f(16|32|64)\b"  # AMD
)


def has_float_atomics(assembly: str) -> bool:
    """Whether PTX, SASS or AMD assembly adds floats atomically, in an order that varies between runs."""
    return _FLOAT_ATOMIC.search(assembly) is not None
