"""A form of several steps, each of which checks and keeps its data."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_origin

from pydantic import PydanticUserError, ValidationError

from django_statekit.charts.codecs import (
    ANY_PAYLOAD,
    TypedCodec,
    describe,
    errors_by_field,
    payload_codec,
)
from django_statekit.charts.definition import Event, Final, History, State, To, Transitions
from django_statekit.charts.names import plain
from django_statekit.charts.step import Refuse, Step
from django_statekit.machine import Machine

from ._options import BadOption
from ._requests import keep_error, keep_result
from ._secret_json import SecretJson, from_secret

_RESUME = "last_step"


@dataclass
class WizardContext:
    data: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    error: Any = None


class _WizardStep:
    """One step. Its rule is a type, a function of its data that answers as a guard, or None."""

    def __init__(self, machine: str, name: str, rule: Any) -> None:
        is_type = isinstance(rule, type) or get_origin(rule) is not None
        if not (rule is None or is_type or callable(rule)):
            advice = "Give each step a type, a function of its data, or None."
            raise BadOption("wizard", "steps", {name: rule}, advice)
        self.name = name
        self.codec = payload_codec(machine, name, rule if is_type else None)
        self.validator: Callable[[Any], object] | None = None if is_type else rule

    def has_secrets(self) -> bool:
        if not isinstance(self.codec, TypedCodec):
            return False
        try:
            return '"format": "password"' in json.dumps(self.codec.adapter.json_schema())
        except PydanticUserError:
            return True  # a type with no schema may hold anything

    def clean(self, sent: Any, kept: Mapping[str, Any]) -> Any:
        """What to keep, or a `Refuse`. With nothing sent, what the step already has stands."""
        if sent is None and self.name in kept:
            return kept[self.name]
        try:
            data = ANY_PAYLOAD.load(self.codec.parse(sent)[1])
            answer = self.validator({} if data is None else data) if self.validator else True
        except ValidationError as error:
            errors = errors_by_field(error)
            return Refuse(describe(errors), errors)
        except ValueError as error:
            return Refuse(str(error))
        except (LookupError, TypeError, AttributeError) as error:
            # A sender can pass any JSON, whatever shape the validator expects.
            return Refuse(f'The data of "{self.name}" cannot be checked ({type(error).__name__}).')
        if isinstance(answer, Refuse):
            return answer
        return data if answer else Refuse(f'The data of "{self.name}" is not valid.')


def wizard(steps: Sequence[Any] | Mapping[str, Any], *, name: str = "wizard") -> Machine:
    """`steps` lists names, or maps each name to a payload type, a validator or None."""
    pages = _read_steps(name, steps)
    # All steps share `next`, so history cannot mask one step's fields and show another's.
    has_secrets = any(page.has_secrets() for page in pages)
    children: dict[str, State | History] = {}
    for index, page in enumerate(pages):
        on: dict[str, Transitions] = {}
        if page is pages[-1]:
            on["next"] = _forward(page, None, has_secrets)
            on["submit"] = _forward(page, "#submitting", has_secrets)
        else:
            on["next"] = _forward(page, pages[index + 1].name, has_secrets)
        if index:
            on["back"] = pages[index - 1].name
        children[page.name] = State(on=on)
    children[_RESUME] = History(default=pages[-1].name)
    return Machine(
        name,
        initial="form",
        context=WizardContext,
        events=dict.fromkeys(["next", "submit"], Event(payload=SecretJson))
        if has_secrets
        else None,
        states={
            "form": State(initial=pages[0].name, states=children, on={"cancel": "cancelled"}),
            "submitting": State(
                entry=announce,
                on={
                    "success": To("complete", do=keep_result),
                    "error": To(f"form.{_RESUME}", do=keep_error),
                },
            ),
            "complete": Final(),
            "cancelled": Final(),
        },
    )


def _read_steps(machine: str, steps: Any) -> list[_WizardStep]:
    listed = list(steps.items()) if isinstance(steps, Mapping) else steps
    advice = "Give a list of names, or a dict from each name to a type or a validator."
    if not isinstance(listed, list | tuple) or not listed:
        raise BadOption("wizard", "steps", steps, advice)
    pages: dict[str, _WizardStep] = {}
    for given in listed:
        key, rule = given if isinstance(given, list | tuple) and len(given) == 2 else (given, None)
        if not isinstance(name := plain(key), str):
            raise BadOption("wizard", "steps", [given], advice)
        if name in pages or name == _RESUME:
            taken = f'The form already has a state "{name}". Rename the step.'
            raise BadOption("wizard", "steps", [name], taken)
        pages[name] = _WizardStep(machine, name, rule)
    return list(pages.values())


def _forward(page: _WizardStep, target: str | None, has_secrets: bool) -> To:
    def cleaned(step: Step) -> Any:
        return page.clean(
            from_secret(step.payload) if has_secrets else step.payload, step.context.data
        )

    def is_valid(step: Step) -> bool | Refuse:
        if not isinstance(answer := cleaned(step), Refuse):
            return True
        return Refuse(answer.reason, answer.errors or {"": answer.reason})

    def keep(step: Step) -> None:
        step.context.data[page.name] = cleaned(step)

    return To(target, guard=is_valid, do=keep)


def announce(step: Step) -> None:
    step.context.error = None
    step.emit("submit", step.context.data)
