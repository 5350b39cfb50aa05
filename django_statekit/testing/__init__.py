"""Helpers for a project's own tests."""

from .placing import place
from .virtual_jobs import JobClock, virtual_time

__all__ = ["JobClock", "place", "virtual_time"]
