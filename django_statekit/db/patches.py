"""Whether Django is as the shortcuts in this package assume: a tested release, and unpatched."""

from types import FunctionType, MethodType

import django

# The newest releases that the tests in tests/db have passed on.
TESTED = {"django": (6, 1), "psycopg": (3, 3)}


def is_tested(package: str, version: str) -> bool:
    return tuple(map(int, version.split(".")[:2])) <= TESTED[package]


def is_tested_django() -> bool:
    return django.VERSION[:2] <= TESTED["django"]


def is_patched(owner: object, *methods: str) -> bool:
    """Whether any of these is not Django's own, on the object or on any of its classes."""
    for name in methods:
        method = getattr(owner, name)
        if type(method) is MethodType:
            method = method.__func__
        # Unlike `__module__`, a function's globals are not copied by the wrapper around it.
        if type(method) is not FunctionType or method.__globals__["__name__"][:7] != "django.":
            return True
    return False
