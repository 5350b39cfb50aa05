"""The states of an XState config, and the ways in which it refers to them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from django_statekit.charts.compiler import size_problem
from django_statekit.charts.errors import ChartError, suggestion
from django_statekit.charts.names import name_problem

_SEGMENT = re.compile(r"(?:^|\.)((?:\\.|[^.\\])*)", re.DOTALL)
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


def escape(key: str) -> str:
    return key.replace("\\", "\\\\").replace(".", "\\.")


def _segments(path: str) -> list[str]:
    return [_ESCAPED.sub(r"\1", segment) for segment in _SEGMENT.findall(path)]


@dataclass(eq=False, slots=True, repr=False)
class StateConfig:
    """One state as the config has it."""

    path: str
    id: str
    config: Mapping[str, Any]
    parent: StateConfig | None
    children: dict[str, StateConfig] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f'state "{self.path}"' if self.parent else "the root state"

    @property
    def type(self) -> Any:
        if self.config.get("type"):
            return self.config["type"]
        if self.config.get("parallel"):
            return "parallel"
        return "history" if self.config.get("history") and not self.children else "compound"


class ConfigTree:
    def __init__(self, config: Mapping[str, Any], name: str | None) -> None:
        self.id = str(config.get("id") or config.get("key") or "(machine)")
        self.name = name or self.id
        self.states: dict[str, StateConfig] = {}
        self.by_id: dict[str, list[StateConfig]] = {}
        self.root = self._add("", config, None, 0)

    def fail(self, problem: str) -> NoReturn:
        raise ChartError(f'Machine "{self.name}": {problem}')

    def _add(self, path: str, config: Any, parent: StateConfig | None, depth: int) -> StateConfig:
        if problem := size_problem(depth, len(self.states)):
            self.fail(problem)
        config = self.mapping(config, f'state "{path}"')
        default_id = f"{self.id}.{path}" if parent else self.id
        state = StateConfig(path, str(config.get("id") or default_id), config, parent)
        self.states[path] = state
        self.by_id.setdefault(state.id, []).append(state)
        for key, child in self.mapping(config.get("states"), f"`states` of {state}").items():
            if problem := name_problem(key, reserved=".|"):
                self.fail(f"the name of a state in {state} {problem}")
            state.children[key] = self._add(
                f"{path}.{key}" if path else key, child, state, depth + 1
            )
        return state

    def mapping(self, value: Any, what: str) -> Mapping[str, Any]:
        if value is None or value == []:
            return {}
        if not isinstance(value, Mapping):
            self.fail(f"{what} must be an object, not {value!r:.60}.")
        return value

    def text(self, value: Any, what: str) -> str:
        if not isinstance(value, str) or not value:
            self.fail(f"{what} must be a name, not {value!r:.60}.")
        return value

    def flag(self, value: Any, what: str) -> bool | None:
        if not isinstance(value, bool | None):
            self.fail(f"{what} must be true or false, not {value!r:.60}.")
        return value

    def check_keys(self, config: Mapping[str, Any], known: Collection[str], what: str) -> None:
        """Refuse any key that says something which would otherwise be lost."""
        for key, value in config.items():
            if key in known or str(key).startswith(("$", "x-")) or value in (None, False, [], {}):
                continue
            advice = suggestion(str(key), known) or " Remove it, or move it into `meta`."
            self.fail(f'{what} has the key "{key}", which is not supported there.{advice}')

    def target(self, source: StateConfig, written: Any, subject: str) -> StateConfig:
        """The state that "sibling.child", ".child" or "#id.child" names."""
        written = self.text(written, f"a target in {source}")
        if written.startswith("."):
            return self.below(source, _segments(written[1:]), written, subject)
        if not written.startswith("#"):
            return self.below(source.parent or source, _segments(written), written, subject)
        first, *rest = _segments(written[1:])
        # Editors leave the dots in an id unescaped.
        for name, keys in ((first, rest), (written[1:], [])):
            if owners := self.by_id.get(name):
                if len(owners) > 1:
                    self.fail(f'{owners[0]} and {owners[1]} share the id "{name}". Change one.')
                return self.below(owners[0], keys, written, subject)
        hint = suggestion(written, (f"#{name}" for name in self.by_id))
        self.fail(f'{subject} "{written}", which does not exist.{hint}')

    def below(self, state: StateConfig, keys: list[str], written: str, subject: str) -> StateConfig:
        for key in filter(None, keys):
            if key not in state.children:
                hint = suggestion(key, state.children)
                self.fail(f'{subject} "{written}", which does not exist.{hint}')
            state = state.children[key]
        return state

    def states_in(self, base: StateConfig, value: Any, subject: str) -> list[StateConfig]:
        """The states that a state value such as "a.b", "#id" or {"a": "b"} names."""
        if isinstance(value, Mapping):
            return [
                found
                for key, inner in value.items()
                for found in self.states_in(self.below(base, [key], key, subject), inner, subject)
            ] or [base]
        if self.text(value, f"what {subject}").startswith("#"):
            return [self.target(base, value, subject)]
        return [self.below(base, _segments(value), value, subject)]
