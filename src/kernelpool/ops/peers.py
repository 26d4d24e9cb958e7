"""The plain torch ways to compute an op, which `kernelpool bench` times beside it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Takes an op's flat arguments, does any untimed preparation, and returns the function to time.
Peer = Callable[..., Callable[[], Any]]


def unprepared(function: Callable[..., Any]) -> Peer:
    """For a function that takes the flat arguments as they are."""
    return lambda *flat: functools.partial(function, *flat)


def eager_and_compiled(
    function: Callable[..., Any], as_peer: Callable[[Callable[..., Any]], Peer] = unprepared
) -> dict[str, Peer]:
    return {"torch": as_peer(function), "torch.compile": as_peer(torch.compile(function, dynamic=False))}
