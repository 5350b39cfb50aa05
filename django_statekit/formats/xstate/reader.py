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
    Children,
    Final,
    History,
    Invoke,
    Parallel,
    State,
    To,
    Version4To,
)
from django_statekit.charts.nodes import INTERNAL, Finding, internal_event, is_wildcard

from . import version4
from .events import PREFIXES, RESERVED, WILDCARDS
from .implementations import Implementations, Provided
from .tree import ConfigTree, StateConfig

_NOTES = {"description", "meta"}
_STATE_KEYS = {
    *_NOTES,
    *("id", "key", "type", "parallel", "initial", "states", "history", "target", "tags"),
    *("entry", "exit", "onEntry", "onExit", "on", "always", "after", "invoke", "onDone"),
    *("output", "data"),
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
    invoke: list[tuple[Invoke | Children, Branches, Branches]]

    def branches(self) -> Branches:
        calls = (done + failed for _, done, failed in self.invoke)
        groups = (*self.on.values(), *self.after.values(), self.always, self.done, *calls)
        return [branch for group in groups for branch in group]


class Reader:
    def __init__(
        self,
        config: Mapping[str, Any],
        name: str | None,
        given: Provided,
        strict: bool,
        version: int | None,
    ) -> None:
        self.tree = ConfigTree(config, name)
        self.fail = self.tree.fail
        if version not in (None, 4, 5):
            self.fail(f"version= is {version!r}. It must be 4 or 5.")
        self.strict = strict
        self.implementations = Implementations(self.tree, given)
        self.tolerated: list[Finding] = []
        self.internal_events: dict[str, list[str]] = {}  # by XState's name
        states = self.tree.states.values()
        self.handlers = {state: self._handlers(state) for state in states}
        parts = [part for s in states for part in (s.config, *self.handlers[s].branches())]
        self.version = version or version4.guess_version(parts)

    def root_options(self) -> dict[str, Any]:
        """Keyword arguments for `Machine`."""
        root = self.tree.root
        if root.config.get("delimiter", ".") != ".":
            self.fail('a custom "delimiter" is not supported. Use dots in targets.')
        if root.type in ("final", "history"):
            self.fail(f'the root state cannot be of type "{root.type}".')
        definition = self._state(root)
        if self.strict:
            self.implementations.require_all()
        return {**vars(definition), "parallel": root.type == "parallel"}

    def context(self) -> Mapping[str, Any]:
        written = self.tree.root.config.get("context")
        if isinstance(written, str):  # the editor saves JavaScript as "{{...}}"
            problem = "its `context` is JavaScript, which cannot run here. Pass context=."
            self._fail_or_warn("no_context", self.tree.root, problem)
            return {}
        return self.tree.mapping(written, "`context`")

    def _fail_or_warn(self, code: str, state: StateConfig, problem: str) -> None:
        """Fail if strict. Otherwise leave a lint finding, so that the chart can still be drawn."""
        if self.strict:
            self.fail(f"{problem} To draw or lint the chart as it is, pass strict=False.")
        self.tolerated.append(Finding(code, problem, state.path))

    def _branches(self, state: StateConfig, written: Any) -> Branches:
        return [
            self.tree.mapping(
                {"target": branch} if isinstance(branch, str) else branch,
                f"a transition of {state}",
            )
            for branch in listed(written)
        ]

    def _optional(self, state: StateConfig, written: Any) -> Branches:
        """XState skips what is false in JavaScript, where an empty object is true."""
        return self._branches(state, written) if written or isinstance(written, Mapping) else []

    def _grouped(self, state: StateConfig, option: str, key: str) -> dict[str, Branches]:
        """`on` or `after`, which XState 4 also takes as a list of transitions that hold `key`."""
        written = state.config.get(option)
        if not isinstance(written, list):
            pairs = self.tree.mapping(written, f"`{option}` of {state}").items()
            return {str(name): self._branches(state, value) for name, value in pairs}
        groups: dict[str, Branches] = {}
        for branch in self._branches(state, written):
            if key not in branch:
                self.fail(f'`{option}` of {state} is a list, so each item needs "{key}".')
            if "*" in groups and branch[key] not in ("*", ""):
                self.fail(f'`on` of {state} lists "*" before "{branch[key]}". Put it last.')
            groups.setdefault(str(branch[key]), []).append(branch)
        return groups

    def _handlers(self, state: StateConfig) -> _Handlers:
        config = state.config
        self.tree.check_keys(config, _STATE_KEYS if state.parent else _ROOT_KEYS, str(state))
        on = self._grouped(state, "on", "event")
        always = on.pop("", []) + self._optional(state, config.get("always"))
        if state.children:
            self._register_event("done", state.id, state.path)
        after: dict[Any, Branches] = {}
        for key, branches in self._grouped(state, "after", "delay").items():
            delay = self._delay(state, key)
            after.setdefault(delay, []).extend(branches)
            event = self._register_event(
                "after", f"{key}.{state.id}", state.path, timer_label(delay)
            )
            self.internal_events[f"xstate.after({key})#{state.id}"] = [event]
        done = self._optional(state, config.get("onDone"))
        return _Handlers(on, after, always, done, self._invocations(state))

    def _register_event(self, kind: str, suffix: str, path: str, label: str = "") -> str:
        event = internal_event(kind, path, label)
        for prefix in PREFIXES[kind]:
            self.internal_events.setdefault(f"{prefix}.{suffix}", []).append(event)
        return event

    def _delay(self, state: StateConfig, key: str) -> Any:
        if not _NUMBER.fullmatch(key):
            return self.implementations.delay(self.tree.text(key, f"a delay of {state}"))
        try:
            return timedelta(milliseconds=float(key))
        except OverflowError:
            self.fail(f"the delay {key:.60} of {state} is too long. Delays are in milliseconds.")

    def _invocations(
        self, state: StateConfig
    ) -> list[tuple[Invoke | Children, Branches, Branches]]:
        found = []
        labels: set[str] = set()
        what = f"an `invoke` of {state}"
        for index, written in enumerate(listed(state.config.get("invoke") or ())):
            config = self.tree.mapping(written, what)
            self.tree.check_keys(config, _INVOKE_KEYS, what)
            src, given_input = config.get("src"), config.get("input")
            if isinstance(src, Mapping) and "states" not in src:
                beside = {key: value for key, value in src.items() if key != "type"}
                src, given_input = src.get("type"), given_input or beside or None
            src = self.tree.text(src, f"`src` of {what}")
            own_id = config.get("id")
            label = str(own_id or (f"{src} {index}" if src in labels else src))
            labels.add(label)
            defaults = (f"{index}.{state.id}", f"{state.id}:invocation[{index}]")
            for name in (label,) if own_id else defaults:
                self._register_event("result", name, state.path, label)
                self._register_event("error", name, state.path, label)
            invoke = self.implementations.service(src, given_input)
            invoke = replace(invoke, name=label, source=src)
            done, failed = (self._optional(state, config.get(k)) for k in ("onDone", "onError"))
            found.append((invoke, done, failed))
        return found

    def _state(self, state: StateConfig) -> BaseState | History:
        config, handlers = state.config, self.handlers[state]
        if state.type not in ("atomic", "compound", "parallel", "final", "history"):
            self.fail(f"{state} has the type {state.type!r:.60}, which XState does not have.")
        kind = state.type
        if state.children and kind not in ("compound", "parallel"):
            problem = f'{state} is of type "{kind}", but has `states`. Remove one or the other.'
            self._fail_or_warn("unused_type", state, problem)
            kind = "compound"
        if kind == "history":
            if config.get("history") not in (None, True, False, "shallow", "deep"):
                self.fail(f'`history` of {state} must be "shallow" or "deep".')
            default = self._targets(state, config, f"{state} defaults to")
            return History(config.get("history") == "deep", _paths(default))
        if config.get("target"):
            self.fail(f'{state} has the key "target", which only a history state can have.')
        basics: dict[str, Any] = {
            "entry": self.implementations.actions(
                state, self._new_or_old(state, config, "entry", "onEntry")
            ),
            "exit": self.implementations.actions(
                state, self._new_or_old(state, config, "exit", "onExit")
            ),
            "tags": [
                self.tree.text(t, f"a tag of {state}") for t in listed(config.get("tags") or ())
            ],
            "description": str(config.get("description") or ""),
            "meta": deepcopy(config.get("meta")),
            "output": self._output(state),
        }
        kinds: dict[str, type[State]] = {"final": OpenFinal, "parallel": Parallel}
        return kinds.get(kind, State)(
            **basics,
            initial=self._initial(state),
            on=self._on(state),
            defer=config.get("x-defer") or (),
            after={d: self._to(state, "a timer", b) for d, b in handlers.after.items()},
            always=self._to(state, "its always", handlers.always),
            on_done=self._to(state, "its onDone", handlers.done),
            invoke=[self._with_transitions(state, *invoke) for invoke in handlers.invoke],
            states={key: self._state(child) for key, child in state.children.items()},
        )

    def _with_transitions(
        self, state: StateConfig, invoke: Invoke | Children, done: Branches, failed: Branches
    ) -> Invoke | Children:
        on_done = self._to(state, f'the result of "{invoke.name}"', done)
        if isinstance(invoke, Invoke):
            on_error = self._to(state, f'the failure of "{invoke.name}"', failed)
            return replace(invoke, on_done=on_done, on_error=on_error)
        if failed:
            self.fail(f'"{invoke.name}" in {state} is Children, which never fails. Remove onError.')
        return replace(invoke, on_done=on_done)

    def _output(self, state: StateConfig) -> Any:
        if function := state.config.get("x-output"):
            return self.implementations.actions(state, function)[0]
        output = self._new_or_old(state, state.config, "output", "data")
        if isinstance(output, str) and output.startswith("{{"):
            problem = (
                f"the `output` of {state} is JavaScript, which cannot run here. Write a value, or "
                'name a function from actions= in "x-output".'
            )
            self._fail_or_warn("no_output", state, problem)
            return None
        return output

    def _new_or_old(self, state: StateConfig, config: Mapping[str, Any], new: str, old: str) -> Any:
        if config.get(new) and config.get(old):
            self.fail(f'{state} has both "{new}" and its older name "{old}". Keep one.')
        return config.get(new) if config.get(new) or config.get(old) is None else config[old]

    def _initial(self, state: StateConfig) -> str | None:
        initial = state.config.get("initial")
        if isinstance(initial, Mapping):
            self.tree.check_keys(initial, {*_NOTES, "target"}, f"`initial` of {state}")
            initial = initial.get("target")
        if initial:
            return self.tree.text(initial, f"`initial` of {state}")
        first = next(
            (key for key, child in state.children.items() if child.type != "history"), None
        )
        if first is None or state.type == "parallel":
            return None
        self._fail_or_warn(
            "no_initial", state, f'{state} needs an `initial` state, such as "{first}".'
        )
        return first

    def _on(self, state: StateConfig) -> dict[str, list[To]]:
        written = self.handlers[state].on
        on: dict[str, list[To]] = {}
        for key in [k for k in written if k not in WILDCARDS] + [
            k for k in WILDCARDS if k in written
        ]:
            transitions = self._to(state, f'"{key}"', written[key])
            for event in self._events(state, key):
                on.setdefault(event, []).extend(transitions)
        return on

    def _events(self, state: StateConfig, key: str) -> list[str]:
        if found := WILDCARDS.get(key) or self.internal_events.get(key):
            return list(found)
        if key.startswith(INTERNAL):
            self.fail(f'{state} handles "{key}", but the prefix "{INTERNAL}" is reserved.')
        if not key.startswith(RESERVED):
            return [key]
        if is_wildcard(key):
            self.fail(f'{state} handles "{key}", which is not supported. Name each event in full.')
        problem = f'{state} handles "{key}", which nothing in this chart causes. Remove it.'
        self.tolerated.append(Finding("unused_transition", problem, state.path))
        return []

    def _targets(
        self, state: StateConfig, config: Mapping[str, Any], subject: str
    ) -> list[StateConfig]:
        return [self.tree.target(state, t, subject) for t in listed(config.get("target") or ())]

    def _to(self, state: StateConfig, what: str, branches: Branches) -> list[To]:
        return [self._branch(state, what, branch) for branch in branches]

    def _branch(self, state: StateConfig, what: str, config: Mapping[str, Any]) -> To:
        where = f"the transition of {state} for {what}"
        is_listed = any(isinstance(state.config.get(option), list) for option in ("on", "after"))
        known = _TRANSITION_KEYS | {"event", "delay"} if is_listed else _TRANSITION_KEYS
        self.tree.check_keys(config, known, where)
        targets = self._targets(state, config, f"{state} sends {what} to")
        guards = []
        if (guard := self._new_or_old(state, config, "guard", "cond")) is not None:
            guards.append(self.implementations.guard(state, guard))
        if config.get("in"):
            base = (state.parent and state.parent.parent) or self.tree.root
            tested = self.tree.states_in(base, config["in"], f"{state} tests for")
            guards.append(self.implementations.state_in(tested))
        reenter = self._reenters(config, where)
        if self.version is None and targets:
            self._note_missing_version(state, targets, config, where)
        if self.version == 4:
            is_version_4 = bool(targets) and version4.may_keep_states(state, targets, reenter)
        else:
            is_version_4 = config.get("meta") == version4.VERSION_4_META
        return (Version4To if is_version_4 else To)(
            _paths(targets),
            self.implementations.combine("and", guards) if guards else None,
            self.implementations.actions(state, config.get("actions")),
            reenter,
            str(config.get("description") or ""),
            compensate=self.tree.flag(config.get("x-compensate"), f"`x-compensate` of {where}"),
        )

    def _reenters(self, config: Mapping[str, Any], where: str) -> bool:
        reenter = self.tree.flag(config.get("reenter"), f"`reenter` of {where}")
        internal = self.tree.flag(config.get("internal"), f"`internal` of {where}")
        if internal is not None:
            if reenter is internal:
                self.fail(f'"reenter" and "internal" disagree in {where}. Keep one.')
            return not internal
        if reenter is not None or self.version != 4:
            return bool(reenter)
        return version4.reenters_by_default(listed(config.get("target") or ()))

    def _note_missing_version(
        self, state: StateConfig, targets: list[StateConfig], config: Mapping[str, Any], where: str
    ) -> None:
        reenter = version4.reenters_by_default(listed(config["target"]))
        if version4.may_differ(state, targets, reenter):
            problem = (
                f"{where} runs differently in XState 4 and 5, and nothing in the config says "
                "which it is for. Pass version=4 or version=5."
            )
            self.tolerated.append(Finding("no_version", problem, state.path))


def _paths(states: list[StateConfig]) -> list[str] | None:
    return [f"#{state.path}" for state in states] or None
