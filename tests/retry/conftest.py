import asyncio

import pytest


@pytest.fixture
def waits(monkeypatch):
    """The seconds slept, on a clock that only sleeping moves."""
    slept = []

    class Time:
        sleep = staticmethod(slept.append)

        @staticmethod
        def monotonic():
            return sum(slept)

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr("django_statekit.retry.policy.time", Time)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return slept
