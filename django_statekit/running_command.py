"""Django does not tell a save, a check or a signal's receiver which command it is for."""

import traceback
from typing import Any

from django.core.management.base import BaseCommand


def running_options(command: type[BaseCommand]) -> dict[str, Any] | None:
    """The options of the command, if the caller is inside it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "execute" and isinstance(frame.f_locals.get("self"), command):
            return dict(frame.f_locals.get("options", {}))
    return None
