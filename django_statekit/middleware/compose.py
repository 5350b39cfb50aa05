"""Lists of middleware: running one, checking one, and asking one where a job goes."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from django_statekit.retry import as_timedelta

from .call import Call, Middleware, Proceed
from .enqueue import Placement, Unique
from .limit import Limit


@dataclass(frozen=True)
class Chain:
    layers: tuple[Middleware, ...]

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        for layer in reversed(self.layers):
            proceed = partial(_enter, layer, proceed)
        return proceed(call)


def _enter(layer: Middleware, proceed: Proceed, call: Call) -> Any:
    return layer(call, proceed)


def flatten(middleware: Iterable[Middleware]) -> Iterator[Middleware]:
    """Every layer, outermost first, with chains opened up."""
    for layer in middleware:
        yield from flatten(layer.layers) if isinstance(layer, Chain) else (layer,)


def chain(*middleware: Middleware) -> Middleware:
    """Combine middleware into one. The first listed is outermost."""
    check_middleware(middleware)
    return Chain(middleware)


def check_middleware(middleware: Iterable[Middleware], *, is_for_listener: bool = False) -> None:
    """Raise ValueError for a list that cannot run."""
    if isinstance(middleware, str) or not isinstance(middleware, Iterable):
        raise ValueError(f"Middleware is given as a list. Write [{middleware!r}].")
    layers = list(flatten(middleware))
    for layer in layers:
        if isinstance(layer, type):
            raise ValueError(
                f"Middleware {layer.__name__} is a class. List an instance: {layer.__name__}(...)."
            )
        if hasattr(layer, "on_enqueue") and not callable(layer):
            raise ValueError(
                f"Middleware {layer!r} has no __call__. Make it a subclass of EnqueueMiddleware."
            )
        if inspect.iscoroutinefunction(getattr(layer, "on_enqueue", None)):
            raise ValueError(f"on_enqueue of {layer!r} is async, but a step cannot wait.")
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
    if is_for_listener and any(isinstance(layer, Unique) for layer in layers):
        raise ValueError("Unique is for invocations, since a listener hears every output.")
    names = [layer.name for layer in layers if isinstance(layer, Limit)]
    for name in (name for name in names if names.count(name) > 1):
        raise ValueError(f'A middleware chain has two limits named "{name}". Rename one.')
    if sum(isinstance(layer, Unique) for layer in layers) > 1:
        raise ValueError(
            "A middleware chain has more than one Unique, but a job has only one key. "
            "Keep one, with a key function that covers both."
        )


def placement(middleware: Iterable[Middleware], call: Call) -> Placement:
    """Where a call's job goes. The innermost middleware has the last word."""
    job = Placement()
    for layer in flatten(middleware):
        if on_enqueue := getattr(layer, "on_enqueue", None):
            on_enqueue(call, job)
            as_timedelta(job.delay)
            if not all(isinstance(text, str | None) for text in (job.queue, job.unique_key)):
                raise TypeError(f"Middleware {layer!r} must set `queue` and `unique_key` to text.")
    return job
