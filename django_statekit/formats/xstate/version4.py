"""Where XState 4 reads a config differently from XState 5."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from .tree import StateConfig

_ONLY_IN_4 = {
    *("cond", "in", "internal", "event", "onEntry", "onExit", "activities", "parallel", "key"),
    *("predictableActionArguments", "preserveActionOrder", "schema", "tsTypes", "delimiter"),
}
_ONLY_IN_5 = {"guard", "reenter", "types"}

# The `meta` of an exported `Version4To`, which XState 5 has no way to write.
VERSION_4_META = {"semantics": "xstate4"}


def is_version_4(states_and_transitions: list[Mapping[str, Any]]) -> bool:
    keys = {key for config in states_and_transitions for key in config}
    handlers = (config.get("on") for config in states_and_transitions)
    eventless = any(isinstance(on, Mapping) and "" in on for on in handlers)
    return (eventless or bool(keys & _ONLY_IN_4)) and not keys & _ONLY_IN_5


def may_keep_states(source: StateConfig, targets: list[StateConfig], reenter: bool) -> bool:
    """Whether XState 4 could leave a state running that XState 5 restarts."""
    if not reenter:
        return True
    holders = (s for s in _lineage(source.parent) if all(s in _lineage(t.parent) for t in targets))
    below = (s for t in targets for s in _lineage(t.parent) if source in _lineage(s))
    return any(state.type == "parallel" for state in (*islice(holders, 1), *below))


def _lineage(state: StateConfig | None) -> Iterator[StateConfig]:
    while state:
        yield state
        state = state.parent
