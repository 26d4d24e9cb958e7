"""The hash that a winner is stored with: of the kernel's description, source and callees."""

import dataclasses
import functools
import hashlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelpool.build import python_source
from kernelpool.build.languages import language
from kernelpool.manifest import CallableKernel, Kernel, Prebuilt, Source
from kernelpool.manifest.codec import changed_fields


def digest(kernel: Kernel) -> str:
    return kernel.digest if isinstance(kernel, Prebuilt) else hash_of(kernel)[:16]


def hash_of(value: object) -> str:
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> object:
    if isinstance(value, str):  # most of a manifest is
        return value
    if isinstance(value, Source):
        return [language(value.language).fingerprint(value), value.entry, value.constants, value.options]
    if isinstance(value, CallableKernel):
        functions = filter(None, (value.function, value.bind))
        return [value.name, value.requires, *map(_function_text, functions)]
    if dataclasses.is_dataclass(value):
        return {name: _plain(item) for name, item in changed_fields(value).items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _function_text(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        bound = [*function.args, *function.keywords.values()]
        texts = [_function_text(item) if callable(item) else repr(item) for item in bound]
        return " ".join([_function_text(function.func), *function.keywords, *texts])
    if isinstance(own := getattr(function, "fingerprint", None), str):  # it stands for one in a file
        return own
    name = getattr(function, "__qualname__", type(function).__qualname__)
    try:
        path = Path(inspect.getfile(inspect.unwrap(function)))
        is_in_module = name.isidentifier() and path.is_file()
        return python_source.fingerprint(path, name) if is_in_module else inspect.getsource(function)
    except (TypeError, OSError):  # compiled code, or typed at a prompt
        return name
