"""Where XState 4 reads a config differently from XState 5."""

from collections.abc import Iterator, Mapping
from typing import Any

from .outline import Spec

_ONLY_IN_4 = {
    *("cond", "in", "internal", "event", "onEntry", "onExit", "activities", "parallel", "key"),
    *("predictableActionArguments", "preserveActionOrder", "schema", "tsTypes", "delimiter"),
}
_ONLY_IN_5 = {"guard", "reenter", "types"}
_WORK = ("entry", "exit", "onEntry", "onExit", "after", "invoke")


def is_version_4(states_and_transitions: list[Mapping[str, Any]]) -> bool:
    keys = {key for config in states_and_transitions for key in config}
    handlers = (config.get("on") for config in states_and_transitions)
    eventless = any(isinstance(on, Mapping) and "" in on for on in handlers)
    return (eventless or bool(keys & _ONLY_IN_4)) and not keys & _ONLY_IN_5


def has_work(spec: Spec) -> bool:
    """Whether leaving the state and entering it again can be told from staying in it."""
    return any(spec.config.get(key) for key in _WORK)


def lineage(spec: Spec | None) -> Iterator[Spec]:
    while spec:
        yield spec
        spec = spec.parent


def entered_by_default(spec: Spec) -> Iterator[Spec]:
    for key, child in spec.children.items():
        if spec.type == "parallel" or key == spec.config.get("initial"):
            yield child
            yield from entered_by_default(child)


def _domain(source: Spec, targets: list[Spec], reenter: bool) -> Spec | None:
    """The state inside which XState 5 restarts everything."""
    if not reenter and all(source in lineage(target) for target in targets):
        return source
    holders = (s for s in lineage(source.parent) if all(s in lineage(t.parent) for t in targets))
    return next(holders, None)


def spared_states(source: Spec, targets: list[Spec], reenter: bool) -> Iterator[Spec]:
    """The states that XState 4 may leave running and XState 5 restarts, where it would show."""
    domain = _domain(source, targets, reenter)
    towards = dict.fromkeys(spec for target in targets for spec in lineage(target))
    kept, aimed_at = set(lineage(domain)), set(targets)
    # An internal transition in XState 4 leaves only the states that it has to. Those in another
    # branch cannot be active, unless the branch is a region.
    related = source in kept or not aimed_at.isdisjoint(lineage(source))
    may_stay = []
    if not reenter and (related or (domain and domain.type == "parallel")):
        may_stay = [spec for spec in towards if spec not in kept]
    for spec in (domain, *may_stay):
        if spec and spec.type == "parallel" and spec not in aimed_at:
            yield from (region for region in spec.children.values() if region not in towards)
    if may_stay or (related and not reenter):
        yield from filter(has_work, may_stay)
        yield from (s for target in targets for s in entered_by_default(target) if has_work(s))


def only_leaf(targets: list[Spec]) -> Spec | None:
    """The one simple state that the targets lead to, if there is just one."""
    entered = (spec for target in targets for spec in (target, *entered_by_default(target)))
    leaves = [spec for spec in entered if not spec.children]
    return leaves[0] if len(leaves) == 1 else None
