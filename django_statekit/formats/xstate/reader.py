"""Turns an XState config into the definitions that a chart is written with."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from django_statekit.charts.compiler import listed, timer_label
from django_statekit.charts.definition import (
    BaseState,
    Final,
    History,
    Invoke,
    Parallel,
    SparingTo,
    State,
    To,
)
from django_statekit.charts.nodes import INTERNAL, Finding, internal_event, is_wildcard

from . import version4
from .events import PREFIXES, RESERVED, WILDCARDS
from .implementations import Implementations, Kinds
from .outline import Outline, Spec

_NOTES = {"description", "meta"}
_STATE_KEYS = {
    *_NOTES,
    *("id", "key", "type", "parallel", "initial", "states", "history", "target", "tags"),
    *("entry", "exit", "onEntry", "onExit", "on", "always", "after", "invoke", "onDone"),
}
_ROOT_KEYS = {
    *_STATE_KEYS,
    *("context", "version", "types", "schema", "schemas", "tsTypes", "strict", "delimiter"),
    *("predictableActionArguments", "preserveActionOrder"),
}
_TRANSITION_KEYS = {*_NOTES, "target", "actions", "guard", "cond", "in", "reenter", "internal"}
_INVOKE_KEYS = {*_NOTES, "src", "id", "systemId", "input", "onDone", "onError"}
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)

Branches = list[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class OpenFinal(State, Final):
    """XState lets a final state have transitions."""


@dataclass
class _Handlers:
    """A state's transitions, in one form whichever way they were written."""

    on: dict[str, Branches]
    after: dict[Any, Branches]  # by delay
    always: Branches
    done: Branches
    invoke: list[tuple[Invoke, Branches, Branches]]

    def branches(self) -> Branches:
        calls = (done + failed for _, done, failed in self.invoke)
        groups = (*self.on.values(), *self.after.values(), self.always, self.done, *calls)
        return [branch for group in groups for branch in group]


class Reader:
    def __init__(
        self,
        config: Mapping[str, Any],
        name: str | None,
        given: Kinds,
        strict: bool,
        version: int | None,
    ) -> None:
        self.outline = Outline(config, name)
        self.fail = self.outline.fail
        if version not in (None, 4, 5):
            self.fail(f"version= is {version!r}. It must be 4 or 5.")
        self.strict = strict
        self.code = Implementations(self.outline, given)
        self.tolerated: list[Finding] = []
        self.internal_events: dict[str, list[str]] = {}  # by XState's name
        specs = self.outline.specs.values()
        self.handlers = {spec: self._handlers(spec) for spec in specs}
        parts = [part for s in specs for part in (s.config, *self.handlers[s].branches())]
        self.version_4 = version == 4 if version else version4.is_version_4(parts)

    def root_options(self) -> dict[str, Any]:
        """Keyword arguments for `Machine`."""
        root = self.outline.root
        if root.config.get("delimiter", ".") != ".":
            self.fail('a custom "delimiter" is not supported. Use dots in targets.')
        if root.type in ("final", "history"):
            self.fail(f'the root state cannot be of type "{root.type}".')
        definition = self._state(root)
        if self.strict:
            self.code.require_all()
        return {**vars(definition), "parallel": root.type == "parallel"}

    def context(self) -> Mapping[str, Any]:
        written = self.outline.root.config.get("context")
        if isinstance(written, str):  # the editor saves JavaScript as "{{...}}"
            problem = "its `context` is JavaScript, which cannot run here. Pass context=."
            self._object_to("no_context", self.outline.root, problem)
            return {}
        return self.outline.mapping(written, "`context`")

    def _object_to(self, code: str, spec: Spec, problem: str) -> None:
        """A fault that keeps the chart from running as meant, but not from being drawn."""
        if self.strict:
            self.fail(f"{problem} To draw or lint the chart as it is, pass strict=False.")
        self.tolerated.append(Finding(code, problem, spec.path))

    def _branches(self, spec: Spec, written: Any) -> Branches:
        return [
            self.outline.mapping(
                {"target": branch} if isinstance(branch, str) else branch, f"a transition of {spec}"
            )
            for branch in listed(written)
        ]

    def _optional(self, spec: Spec, written: Any) -> Branches:
        """XState skips what is false in JavaScript, where an empty object is true."""
        return self._branches(spec, written) if written or isinstance(written, Mapping) else []

    def _grouped(self, spec: Spec, option: str, key: str) -> dict[str, Branches]:
        """`on` or `after`, which XState 4 also takes as a list of transitions that hold `key`."""
        written = spec.config.get(option)
        if not isinstance(written, list):
            pairs = self.outline.mapping(written, f"`{option}` of {spec}").items()
            return {str(name): self._branches(spec, value) for name, value in pairs}
        groups: dict[str, Branches] = {}
        for branch in self._branches(spec, written):
            if key not in branch:
                self.fail(f'`{option}` of {spec} is a list, so each item needs "{key}".')
            if "*" in groups and branch[key] not in ("*", ""):
                self.fail(f'`on` of {spec} lists "*" before "{branch[key]}". Put it last.')
            groups.setdefault(str(branch[key]), []).append(branch)
        return groups

    def _handlers(self, spec: Spec) -> _Handlers:
        config = spec.config
        self.outline.check_keys(config, _STATE_KEYS if spec.parent else _ROOT_KEYS, str(spec))
        on = self._grouped(spec, "on", "event")
        always = on.pop("", []) + self._optional(spec, config.get("always"))
        if spec.children:
            self._note_event("done", spec.id, spec.path)
        after: dict[Any, Branches] = {}
        for key, branches in self._grouped(spec, "after", "delay").items():
            delay = self._delay(spec, key)
            after.setdefault(delay, []).extend(branches)
            event = self._note_event("after", f"{key}.{spec.id}", spec.path, timer_label(delay))
            self.internal_events[f"xstate.after({key})#{spec.id}"] = [event]
        done = self._optional(spec, config.get("onDone"))
        return _Handlers(on, after, always, done, self._invocations(spec))

    def _note_event(self, kind: str, suffix: str, path: str, label: str = "") -> str:
        event = internal_event(kind, path, label)
        for prefix in PREFIXES[kind]:
            self.internal_events.setdefault(f"{prefix}.{suffix}", []).append(event)
        return event

    def _delay(self, spec: Spec, key: str) -> Any:
        if not _NUMBER.fullmatch(key):
            return self.code.delay(self.outline.text(key, f"a delay of {spec}"))
        try:
            return timedelta(milliseconds=float(key))
        except OverflowError:
            self.fail(f"the delay {key:.60} of {spec} is too long. Delays are in milliseconds.")

    def _invocations(self, spec: Spec) -> list[tuple[Invoke, Branches, Branches]]:
        found = []
        labels: set[str] = set()
        what = f"an `invoke` of {spec}"
        for index, written in enumerate(listed(spec.config.get("invoke") or ())):
            config = self.outline.mapping(written, what)
            self.outline.check_keys(config, _INVOKE_KEYS, what)
            src, given_input = config.get("src"), config.get("input")
            if isinstance(src, Mapping) and "states" not in src:
                beside = {key: value for key, value in src.items() if key != "type"}
                src, given_input = src.get("type"), given_input or beside or None
            src = self.outline.text(src, f"`src` of {what}")
            own_id = config.get("id")
            label = str(own_id or (f"{src} {index}" if src in labels else src))
            labels.add(label)
            defaults = (f"{index}.{spec.id}", f"{spec.id}:invocation[{index}]")
            for name in (label,) if own_id else defaults:
                self._note_event("result", name, spec.path, label)
                self._note_event("error", name, spec.path, label)
            invoke = self.code.service(src, given_input)
            invoke = replace(invoke, name=label, source=src)
            done, failed = (self._optional(spec, config.get(k)) for k in ("onDone", "onError"))
            found.append((invoke, done, failed))
        return found

    def _state(self, spec: Spec) -> BaseState | History:
        config, handlers = spec.config, self.handlers[spec]
        if spec.type not in ("atomic", "compound", "parallel", "final", "history"):
            self.fail(f"{spec} has the type {spec.type!r:.60}, which XState does not have.")
        kind = spec.type
        if spec.children and kind not in ("compound", "parallel"):
            problem = f'{spec} is of type "{kind}", but has `states`. Remove one or the other.'
            self._object_to("unused_type", spec, problem)
            kind = "compound"
        if kind == "history":
            if config.get("history") not in (None, True, False, "shallow", "deep"):
                self.fail(f'`history` of {spec} must be "shallow" or "deep".')
            default = self._targets(spec, config, f"{spec} defaults to")
            return History(config.get("history") == "deep", _paths(default))
        if config.get("target"):
            self.fail(f'{spec} has the key "target", which only a history state can have.')
        basics: dict[str, Any] = {
            "entry": self.code.actions(spec, self._either(spec, config, "entry", "onEntry")),
            "exit": self.code.actions(spec, self._either(spec, config, "exit", "onExit")),
            "tags": [
                self.outline.text(t, f"a tag of {spec}") for t in listed(config.get("tags") or ())
            ],
            "description": str(config.get("description") or ""),
            "meta": deepcopy(config.get("meta")),
        }
        kinds: dict[str, type[State]] = {"final": OpenFinal, "parallel": Parallel}
        return kinds.get(kind, State)(
            **basics,
            initial=self._initial(spec),
            on=self._on(spec),
            after={d: self._to(spec, "a timer", b) for d, b in handlers.after.items()},
            always=self._to(spec, "its always", handlers.always),
            on_done=self._to(spec, "its onDone", handlers.done),
            invoke=[
                replace(
                    invoke,
                    on_done=self._to(spec, f'the result of "{invoke.name}"', done),
                    on_error=self._to(spec, f'the failure of "{invoke.name}"', failed),
                )
                for invoke, done, failed in handlers.invoke
            ],
            states={key: self._state(child) for key, child in spec.children.items()},
        )

    def _either(self, spec: Spec, config: Mapping[str, Any], new: str, old: str) -> Any:
        if config.get(new) and config.get(old):
            self.fail(f'{spec} has both "{new}" and its older name "{old}". Keep one.')
        return config.get(new) if config.get(new) or config.get(old) is None else config[old]

    def _initial(self, spec: Spec) -> str | None:
        initial = spec.config.get("initial")
        if isinstance(initial, Mapping):
            self.outline.check_keys(initial, {*_NOTES, "target"}, f"`initial` of {spec}")
            initial = initial.get("target")
        if initial:
            return self.outline.text(initial, f"`initial` of {spec}")
        first = next((key for key, child in spec.children.items() if child.type != "history"), None)
        if first is None or spec.type == "parallel":
            return None
        self._object_to("no_initial", spec, f'{spec} needs an `initial` state, such as "{first}".')
        return first

    def _on(self, spec: Spec) -> dict[str, list[To]]:
        written = self.handlers[spec].on
        on: dict[str, list[To]] = {}
        for key in [k for k in written if k not in WILDCARDS] + [
            k for k in WILDCARDS if k in written
        ]:
            transitions = self._to(spec, f'"{key}"', written[key])
            for event in self._events(spec, key):
                on.setdefault(event, []).extend(transitions)
        return on

    def _events(self, spec: Spec, key: str) -> list[str]:
        if found := WILDCARDS.get(key) or self.internal_events.get(key):
            return list(found)
        if key.startswith(INTERNAL):
            self.fail(f'{spec} handles "{key}", but the prefix "{INTERNAL}" is reserved.')
        if not key.startswith(RESERVED):
            return [key]
        if is_wildcard(key):
            self.fail(f'{spec} handles "{key}", which is not supported. Name each event in full.')
        problem = f'{spec} handles "{key}", which nothing in this chart causes. Remove it.'
        self.tolerated.append(Finding("unused_transition", problem, spec.path))
        return []

    def _targets(self, spec: Spec, config: Mapping[str, Any], subject: str) -> list[Spec]:
        return [self.outline.target(spec, t, subject) for t in listed(config.get("target") or ())]

    def _to(self, spec: Spec, what: str, branches: Branches) -> list[To]:
        return [self._branch(spec, what, branch) for branch in branches]

    def _branch(self, spec: Spec, what: str, config: Mapping[str, Any]) -> To:
        where = f"the transition of {spec} for {what}"
        is_listed = any(isinstance(spec.config.get(option), list) for option in ("on", "after"))
        known = _TRANSITION_KEYS | {"event", "delay"} if is_listed else _TRANSITION_KEYS
        self.outline.check_keys(config, known, where)
        targets = self._targets(spec, config, f"{spec} sends {what} to")
        guards = []
        if (guard := self._either(spec, config, "guard", "cond")) is not None:
            guards.append(self.code.guard(spec, guard))
        if config.get("in"):
            base = (spec.parent and spec.parent.parent) or self.outline.root
            states = self.outline.states_in(base, config["in"], f"{spec} tests for")
            guards.append(self.code.state_in(states))
        reenter = self._reenters(config, where)
        if self.version_4:
            spares = bool(targets) and version4.may_spare(spec, targets, reenter)
        else:
            spares = config.get("meta") == version4.SPARING
        return (SparingTo if spares else To)(
            _paths(targets),
            self.code.combine("and", guards) if guards else None,
            self.code.actions(spec, config.get("actions")),
            reenter,
            str(config.get("description") or ""),
        )

    def _reenters(self, config: Mapping[str, Any], where: str) -> bool:
        reenter = self.outline.flag(config.get("reenter"), f"`reenter` of {where}")
        internal = self.outline.flag(config.get("internal"), f"`internal` of {where}")
        if internal is not None:
            if reenter is internal:
                self.fail(f'"reenter" and "internal" disagree in {where}. Keep one.')
            return not internal
        if reenter is not None or not self.version_4:
            return bool(reenter)
        targets = listed(config.get("target") or ())
        return bool(targets) and not any(target.startswith(".") for target in targets)


def _paths(specs: list[Spec]) -> list[str] | None:
    return [f"#{spec.path}" for spec in specs] or None
