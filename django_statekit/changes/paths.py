"""Dotted paths, of states and of fields."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def path_prefixes(path: str) -> list[str]:
    """The paths from a top-level state down to this one."""
    parts = path.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


@lru_cache(maxsize=1024)
def active_paths(value: str) -> frozenset[str]:
    """The states that a stored value names, and all that hold them."""
    return frozenset({"", *(path for leaf in value.split("|") for path in path_prefixes(leaf))})


def entered_key(path: str) -> str:
    # Django's JSON lookups would read a state named "2" as a list index.
    return f"#{path}"


def rekeyed(mapping: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """If two keys become one, the key that already had the new name wins."""
    renamed: dict[str, Any] = {}
    for key, value in mapping.items():
        if (new := rename(key)) == key or new not in renamed:
            renamed[new] = value
    return renamed
