"""From a mnemonic to the function that builds its step."""

import re
from collections.abc import Callable
from functools import cache

from kernelpool.emulator.waves import Waves

Step = Callable[[Waves], None]
# Called with the statement and the pattern's groups. It returns None for an instruction with no effect here.
Builder = Callable[..., Step | None]

_BUILDERS: list[tuple[re.Pattern[str], Builder]] = []


def instruction(pattern: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        _BUILDERS.append((re.compile(pattern), builder))
        return builder

    return register


@cache
def builder_of(name: str) -> tuple[Builder, tuple[str | None, ...]] | None:
    for pattern, builder in _BUILDERS:
        if found := pattern.fullmatch(name):
            return builder, found.groups()
    return None
