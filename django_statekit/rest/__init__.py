"""Machines in Django REST framework."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .responses import MachineField
    from .views import StateMachineViewSetMixin

__all__ = ["MachineField", "StateMachineViewSetMixin"]

_MODULES = {"MachineField": ".responses", "StateMachineViewSetMixin": ".views"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, because start-up imports `patches` before DRF's views can be imported.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("drf_spectacular"):
        import_module(".schema", __name__)
    return getattr(import_module(_MODULES[name], __name__), name)
