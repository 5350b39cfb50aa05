"""Telling sockets that a row has moved.

A notification carries no data. Sockets read the steps from the database, so one that is lost, late
or repeated affects only how soon they see a step.
"""

import asyncio
import atexit
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from channels.layers import InMemoryChannelLayer, get_channel_layer

from django_statekit.columns import digest
from django_statekit.logs import log_error
from django_statekit.tables import Entry

TIMEOUT = 2
RETRY_DELAY = 5
BACKLOG = 10_000
_BATCH_SIZE = 20
_RENEWAL = 3600  # A layer forgets a group's members after a day.

_in_process: dict[str, set[Callable[[], object]]] = {}


def group_of(machine: str, object_id: str) -> str:
    return f"statekit.{digest(machine, object_id)}"


def _shared_layer() -> Any:
    layer = get_channel_layer()
    # The one in memory reaches no other process, and must not be used from two threads.
    return None if isinstance(layer, InMemoryChannelLayer) else layer


class _Publisher:
    """Has a thread of its own, so that a send never waits for the channel layer."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting: dict[str, None] = {}
        self.is_busy = False
        self.thread: threading.Thread | None = None

    def add(self, group: str) -> None:
        with self.changed:
            if len(self.waiting) < BACKLOG:
                self.waiting[group] = None
            if self.thread is None:
                self.thread = threading.Thread(target=self.run, name="statekit-live", daemon=True)
                self.thread.start()
            self.changed.notify_all()

    def run(self) -> None:
        loop = asyncio.new_event_loop()
        while True:
            with self.changed:
                self.is_busy = False
                self.changed.notify_all()
                self.changed.wait_for(lambda: self.waiting)
                groups, self.waiting, self.is_busy = list(self.waiting), {}, True
            try:
                loop.run_until_complete(self.publish(groups))
            except Exception as error:
                log_error("Could not notify sockets, which will poll", error, logging.WARNING)
                loop.run_until_complete(asyncio.sleep(RETRY_DELAY))

    async def publish(self, groups: list[str]) -> None:
        layer = _shared_layer()
        for start in range(0, len(groups), _BATCH_SIZE):
            some = groups[start : start + _BATCH_SIZE]
            async with asyncio.timeout(TIMEOUT):
                await asyncio.gather(
                    *(layer.group_send(g, {"type": "statekit.changed"}) for g in some)
                )

    def flush(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not (self.waiting or self.is_busy), TIMEOUT)


_publisher = _Publisher()


def _reset() -> None:
    global _publisher
    _publisher = _Publisher()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)
# A management command may exit right after its send.
atexit.register(lambda: _publisher.flush())


def notify(entry: Entry, **kwargs: Any) -> None:
    group = group_of(entry.machine, entry.object_id)
    if _shared_layer():
        _publisher.add(group)
    for wake in _in_process.get(group, set()).copy():
        wake()


async def listen(group: str, notified: asyncio.Event) -> None:
    """Set `notified` at each notification until cancelled. Set it on joining too, to catch up."""
    if layer := _shared_layer():
        return await _listen_on(layer, group, notified)
    wake = partial(asyncio.get_running_loop().call_soon_threadsafe, notified.set)
    _in_process.setdefault(group, set()).add(wake)
    try:
        notified.set()
        await asyncio.Future()
    finally:
        _in_process[group].remove(wake)
        if not _in_process[group]:
            del _in_process[group]


async def _listen_on(layer: Any, group: str, notified: asyncio.Event) -> None:
    channel = None
    try:
        while True:
            joined_at = math.inf
            try:
                async with asyncio.timeout(TIMEOUT):
                    channel = channel or await layer.new_channel()
                    await layer.group_add(group, channel)
                joined_at = time.monotonic()
                async with asyncio.timeout(_RENEWAL):
                    while True:
                        notified.set()
                        await layer.receive(channel)
            except Exception as error:
                # redis-py times out an idle wait, so only an early failure means an outage.
                if time.monotonic() - joined_at < TIMEOUT:
                    log_error("A socket has no channel layer, so it polls", error, logging.WARNING)
                    await asyncio.sleep(RETRY_DELAY)
    finally:
        with suppress(Exception):
            async with asyncio.timeout(TIMEOUT):
                await layer.group_discard(group, channel)
