"""Where XState 4 reads a config differently from XState 5."""

from collections.abc import Iterator, Mapping, Sequence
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


def guess_version(states_and_transitions: list[Mapping[str, Any]]) -> int | None:
    """None if nothing in the config tells."""
    keys = {key for config in states_and_transitions for key in config}
    if keys & _ONLY_IN_5:
        return 5
    handlers = (config.get("on") for config in states_and_transitions)
    eventless = any(isinstance(on, Mapping) and "" in on for on in handlers)
    return 4 if eventless or keys & _ONLY_IN_4 else None


def reenters_by_default(targets: Sequence[str]) -> bool:
    return bool(targets) and not any(target.startswith(".") for target in targets)


def may_differ(source: StateConfig, targets: list[StateConfig], reenter: bool) -> bool:
    """Whether the versions could be seen to differ. `reenter` is what XState 4 would do."""
    if may_keep_states(source, targets, reenter=True):
        return True
    if not all(source in _lineage(target) for target in targets):
        return False
    if reenter:
        return _has_work(source)
    between = [s for target in targets for s in _lineage(target) if source in _lineage(s.parent)]
    return any(map(_has_work, between)) or any(map(_has_work_below, targets))


def _has_work(state: StateConfig) -> bool:
    return any(map(state.config.get, ("entry", "exit", "after", "invoke")))


def _has_work_below(state: StateConfig) -> bool:
    return any(_has_work(child) or _has_work_below(child) for child in state.children.values())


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
