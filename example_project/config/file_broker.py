"""Celery's filesystem:// broker, which lets the demo run with no server. Not for production."""

from json import JSONDecodeError
from queue import Empty
from typing import Any

from kombu.transport import filesystem


class Channel(filesystem.Channel):
    def _get(self, queue: str) -> Any:
        try:
            return super()._get(queue)
        except JSONDecodeError:
            # Kombu can take a file that is still being written, and the error would end the worker.
            # The message is only a wake-up: the sweep sends another.
            raise Empty from None


class Transport(filesystem.Transport):
    Channel = Channel
