"""Putting middleware together, with mistakes refused where they are written."""

import inspect
from collections.abc import Iterable

from .call import Middleware
from .enqueue import Unique
from .layers import Chain, flatten


def chain(*middleware: Middleware) -> Middleware:
    """Combine middleware into one. The first listed is outermost."""
    check_middleware(middleware)
    return Chain(middleware)


def check_middleware(middleware: Iterable[Middleware]) -> None:
    """Raise ValueError for a list that cannot run."""
    if isinstance(middleware, str) or not isinstance(middleware, Iterable):
        raise ValueError(f"Middleware is given as a list. Write [{middleware!r}].")
    layers = list(flatten(middleware))
    for layer in layers:
        if isinstance(layer, type):
            raise ValueError(
                f"Middleware {layer.__name__} is a class. List an instance: {layer.__name__}(...)."
            )
        if not callable(layer):
            raise ValueError(
                f"Middleware {layer!r} is not callable. List a function of (call, proceed)."
            )
        if inspect.iscoroutinefunction(layer) or inspect.iscoroutinefunction(type(layer).__call__):
            raise ValueError(
                f"Middleware {layer!r} is async, but a chain is synchronous, even around an async "
                "function. Define it with a plain `def`."
            )
        try:
            inspect.signature(layer).bind("call", "proceed")
        except TypeError:
            raise ValueError(
                f"Middleware {layer!r} takes the wrong arguments. Define it with (call, proceed)."
            ) from None
    if sum(isinstance(layer, Unique) for layer in layers) > 1:
        raise ValueError(
            "A middleware chain has more than one Unique, but a job has only one key. "
            "Keep one, with a key function that covers both."
        )
