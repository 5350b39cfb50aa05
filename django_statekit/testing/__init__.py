"""Helpers for a project's own tests."""

from .coverage import Unreached
from .exploring import explore
from .placing import place
from .virtual_jobs import JobClock, virtual_time

__all__ = ["JobClock", "Unreached", "explore", "place", "virtual_time"]
