"""Machines in Django REST framework."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .serializers import MachineField
    from .views import StateMachineViewSetMixin

__all__ = ["MachineField", "StateMachineViewSetMixin"]

_MODULES = {"MachineField": ".serializers", "StateMachineViewSetMixin": ".views"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, because `fields` is imported before DRF's views safely can be.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("drf_spectacular"):
        import_module(".schema", __name__)
    return getattr(import_module(_MODULES[name], __name__), name)
