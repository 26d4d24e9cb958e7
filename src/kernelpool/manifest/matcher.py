"""Whether a kernel accepts a call."""

from collections.abc import Iterable

from kernelpool.errors import ManifestError
from kernelpool.manifest.arguments import pack_scalars
from kernelpool.manifest.expression import Facts, evaluate
from kernelpool.manifest.model import Kernel, Launch, Manifest

MOST_BLOCKS = ((1 << 31) - 1, 65535, 65535)
MOST_KEPT_ZERO_BYTES = 1 << 16
LAYOUT_SUFFIX = "_layout"  # of the facts that are not empty when a tensor is packed, such as w_layout


def refusal(kernel: Kernel, facts: Facts) -> str | None:
    """Why the kernel cannot take the call, or None if it can."""
    for fact, layout in facts.items():
        if layout and fact.endswith(LAYOUT_SUFFIX) and not any(fact in text for text in kernel.requires):
            return f"does not ask for {fact} == {layout!r}"
    if unmet := first_unmet(kernel.requires, facts):
        return unmet
    try:
        if isinstance(kernel, Manifest):
            for launch in kernel.launches:
                pack_scalars(launch.args, facts)
                grid_of(launch, facts)
            kept = [evaluate(space.bytes, facts) for space in kernel.workspace if space.starts == "kept_zero"]
            if len(kept) > 1 or sum(kept) > MOST_KEPT_ZERO_BYTES:
                return f"needs more than one kept_zero workspace of {MOST_KEPT_ZERO_BYTES} bytes"
    except ManifestError as error:
        return str(error)
    return None


def first_unmet(conditions: Iterable[str], facts: Facts) -> str | None:
    try:
        return next((f"needs {text}" for text in conditions if not evaluate(text, facts)), None)
    except ManifestError as error:
        return str(error)


def grid_of(launch: Launch, facts: Facts) -> tuple[int, int, int]:
    x, y, z, *more = [evaluate(text, facts) for text in launch.grid] + [1] * (3 - len(launch.grid))
    fits = all(
        isinstance(size, int) and 0 <= size <= most for size, most in zip((x, y, z), MOST_BLOCKS, strict=True)
    )
    if more or not fits:
        raise ManifestError(f"a grid of {(x, y, z, *more)} blocks cannot be launched")
    return x, y, z
