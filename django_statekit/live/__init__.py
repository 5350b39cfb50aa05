"""Streams a row's transitions over a WebSocket, with Channels."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .consumer import StateConsumer

__all__ = ["StateConsumer"]


def __getattr__(name: str) -> Any:
    # This package is an app, so Django imports it before models can be.
    if name != "StateConsumer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .consumer import StateConsumer

    return StateConsumer
