"""What the checks share."""

from collections.abc import Sequence
from typing import Any

from django.apps import AppConfig
from django.core.checks import ERROR, WARNING, CheckMessage

from django_statekit.rows.bound_machine import BoundMachine, all_machines

Apps = Sequence[AppConfig] | None


def message(code: str, text: str, hint: str, obj: Any = None) -> CheckMessage:
    """The code's letter gives the level, and the code is its anchor in the manual."""
    level = ERROR if code.startswith("E") else WARNING
    hint = f"{hint} See checks.md#{code.lower()} in the manual.".lstrip()
    return CheckMessage(level, text, hint, obj, f"statekit.{code}")


def machines_in(app_configs: Apps) -> list[BoundMachine]:
    return [
        bound
        for bound in all_machines()
        if app_configs is None or bound.model._meta.app_config in app_configs
    ]
