"""Several middleware as one, the first outermost."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from .call import Call, Middleware, Proceed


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
