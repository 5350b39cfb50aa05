"""Describes the endpoints to drf-spectacular, with one typed operation for each event."""

import re
from copy import deepcopy
from typing import Any
from urllib.parse import quote

from drf_spectacular.extensions import OpenApiSerializerFieldExtension, OpenApiViewExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import get_view_model
from drf_spectacular.settings import spectacular_settings
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter
from pydantic import TypeAdapter

from django_statekit.charts.errors import EventRefused
from django_statekit.facade import REASON_LENGTH, BoundMachine, access, assigned_events
from django_statekit.presentation import payload_schema

from . import parsing, responses
from .json_schema import Json, to_openapi
from .views import ACTIONS, LARGEST_PAGE, SENDING, StateMachineViewSetMixin

_PENDING = "x-statekit"
_ERRORS = {
    400: "The payload, a header or a query value is not valid.",
    401: "The credentials are missing or wrong.",
    403: "You do not have permission.",
    404: "There is no such row.",
    409: "The row's state, a guard or a rule of its model refuses the event.",
    411: "The server cannot read a body that has no Content-Length.",
    412: "The row is not at the version in If-Match.",
    415: "The body's media type is not supported.",
    422: "The Idempotency-Key was used for another request.",
}
_ANSWERS: dict[str, tuple[Any, tuple[int, ...]]] = {
    "machine_state": (responses.RowState, (404,)),
    "machine_history": (responses.HistoryPage, (404,)),
    "machine_chart": (responses.ChartBody, ()),
    "machine_send": (responses.Sent, (404, 409, 411, 412, 415, 422)),
    "machine_send_many": (responses.BulkOutcome, (411, 415)),
}


def _parameter(name: str, where: Any, about: str, **schema: Any) -> OpenApiParameter:
    return OpenApiParameter(name, {"type": "string", **schema}, where, description=about)


_KEY = _parameter("Idempotency-Key", "header", "Makes a retry safe.", maxLength=parsing.KEY_LENGTH)
_PREFER = _parameter("Prefer", "header", "With wait=5, answers once the row's calls have ended.")
_PARAMETERS = {
    "machine_state": [
        _parameter("If-None-Match", "header", "The ETag of a state that you hold."),
        _PREFER,
    ],
    "machine_history": [
        _parameter(
            "after", "query", "The last version that you have.", type="integer", minimum=0,
            maximum=10**18 - 1,
        ),
        _parameter(
            "limit", "query", f"The page size. A page holds at most {LARGEST_PAGE}.",
            type="integer", minimum=1, maximum=10**18 - 1,
        ),
    ],
    "machine_send": [
        _KEY,
        _PREFER,
        _parameter(
            "If-Match", "header", "The ETag of the state that you saw, or its version.",
            pattern=f"^{parsing.VERSION_TAG}$",
        ),
        _parameter("reason", "query", "Goes in the row's history.", maxLength=REASON_LENGTH),
    ],
    "machine_send_many": [_KEY],
}  # fmt: skip


def _camel(*names: str) -> str:
    return "".join(word.capitalize() for word in re.findall("[A-Za-z0-9]+", " ".join(names)))


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


class _Operations(AutoSchema):
    """Mixed into the project's own schema class, as its first base."""

    view: Any

    def _machines(self) -> dict[str, BoundMachine]:
        if (model := get_view_model(self.view)) is None:  # type: ignore[no-untyped-call]
            return {}
        self.view.machine_model = model
        return dict(self.view.bound_machines())

    def is_excluded(self) -> bool:
        # A GET on an event's address is for people who browse. The operation says the same.
        is_event_page = self.view.action in SENDING and self.method != "POST"
        return is_event_page or super().is_excluded()

    def get_override_parameters(self) -> Any:
        action, machines = self.view.action, self._machines()
        added = list(_PARAMETERS.get(action, ()))
        if action in SENDING:
            added.append(OpenApiParameter("event", location="path", exclude=True))
        if action in ACTIONS and len(machines) > 1:
            added.append(_parameter("field", "query", "Which machine.", enum=list(machines)))
        if action == "list":
            for name, bound in machines.items():
                nodes = bound.machine.chart.nodes.values()
                paths = [node.path for node in nodes if node.parent and node.kind != "history"]
                items = {"type": "string", "enum": paths}
                about = "Only rows in one of these states, or in a state inside it."
                most = parsing.STATES_IN_FILTER
                added.append(
                    _parameter(name, "query", about, type="array", items=items, maxItems=most)
                )
            if any(assigned_events(bound.machine) for bound in machines.values()):
                about = "Only rows whose state handles an event that is assigned to you."
                added.append(_parameter("assigned", "query", about, enum=["me"]))
        return [*added, *super().get_override_parameters()]

    def get_request_serializer(self) -> Any:
        return None if self.view.action in ACTIONS else super().get_request_serializer()

    def get_response_serializers(self) -> Any:
        is_ours = self.view.action in ACTIONS
        return OpenApiTypes.OBJECT if is_ours else super().get_response_serializers()

    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        operation = super().get_operation(*args, **kwargs)
        if operation and self.view.action == "list":
            operation["responses"].setdefault("400", {"description": "A filter is not valid."})
        if not operation or self.view.action not in ACTIONS:
            return operation
        components: Json = {}

        def described(kind: Any) -> Json:
            schema = TypeAdapter(kind).json_schema()
            name = kind.__name__
            wrapped = {"$ref": f"#/$defs/{name}", "$defs": schema.pop("$defs", {}) | {name: schema}}
            return _content(to_openapi(wrapped, "Statekit", components))

        answer, statuses = _ANSWERS[self.view.action]
        by_status = operation["responses"]
        by_status["200"] = {"description": "Done.", **described(answer)}
        error_body = described(responses.ErrorBody)
        for status in (400, 401, 403, *statuses):
            by_status[str(status)] = {"description": _ERRORS[status], **error_body}
        if answer in (responses.RowState, responses.Sent):
            by_status["200"]["headers"] = {"ETag": {"schema": {"type": "string"}}}
        if answer is responses.Sent:
            by_status["202"] = by_status["200"] | {"description": "The event is deferred."}
        if answer is responses.RowState:
            by_status["304"] = {"description": "The state is the one in If-None-Match."}
        events = self._by_event(operation, components) if self.view.action in SENDING else None
        operation[_PENDING] = (components, events)
        # An operation cannot add paths, and a project should not have to list a hook.
        if expand_event_paths not in spectacular_settings.POSTPROCESSING_HOOKS:
            hooks = [*spectacular_settings.POSTPROCESSING_HOOKS, expand_event_paths]
            spectacular_settings.POSTPROCESSING_HOOKS = hooks  # type: ignore[attr-defined]
        return operation

    def _by_event(self, generic: Json, components: Json) -> dict[str, Json]:
        owners: dict[str, list[BoundMachine]] = {}
        for bound in self._machines().values():
            for event in access.public_events(bound.machine):
                owners.setdefault(event, []).append(bound)
        is_bulk = self.view.action == "machine_send_many"
        stem = generic["operationId"].removesuffix("_create") + ("_bulk" if is_bulk else "")
        operations: dict[str, Json] = {}
        words: set[str] = set()
        for event, machines in owners.items():
            word = re.sub(r"\W", "_", event)
            while word.lower() in words:
                word += "_"
            words.add(word.lower())
            choices = [
                to_openapi(
                    payload_schema(bound.machine, event),
                    _camel(bound.label) + _camel(event) + str(word.count("_") or ""),
                    components,
                )
                for bound in machines
            ]
            body: Json = choices[0] if len(choices) == 1 else {"anyOf": choices}
            required = not any(_takes_nothing(bound, event) for bound in machines)
            if is_bulk:
                payload, body = body, to_openapi(parsing.BulkRequest.model_json_schema(), "", {})
                body["properties"]["payload"] = payload
                body["required"] += ["payload"] * required
            operation = operations[event] = deepcopy(generic)
            operation["operationId"] = f"{stem}_{word}"
            operation["summary"] = str(machines[0].machine.events[event].label)
            operation["requestBody"] = {"required": required or is_bulk, **_content(body)}
            for parameter in operation["parameters"]:
                if parameter["name"] == "field":
                    parameter["schema"]["enum"] = [bound.name for bound in machines]
        return operations


def _takes_nothing(bound: BoundMachine, event: str) -> bool:
    try:
        bound.machine.parse(event, None)
    except EventRefused:
        return False
    return True


def expand_event_paths(result: Json, **kwargs: Any) -> Json:
    """Add the shared components, and give each event a path of its own."""
    paths = result["paths"]
    for path, methods in list(paths.items()):
        for operation in methods.values():
            components, events = operation.pop(_PENDING, ({}, None))
            if components:
                result.setdefault("components", {}).setdefault("schemas", {}).update(components)
            if events is not None:
                del paths[path]
                for event, typed in events.items():
                    paths[path.replace("{event}", quote(event))] = {"post": typed}
    return result


class _Views(OpenApiViewExtension):  # type: ignore[no-untyped-call]
    target_class = StateMachineViewSetMixin
    match_subclasses = True
    priority = -1

    def view_replacement(self) -> Any:
        view = getattr(self.target, "cls", self.target)
        if not isinstance(view.schema, AutoSchema):
            return view
        schema = type("Schema", (_Operations, type(view.schema)), {})
        kept = {"__doc__": view.__doc__, "__module__": view.__module__}
        return type(view.__name__, (view,), {**kept, "schema": schema()})


class _Field(OpenApiSerializerFieldExtension):  # type: ignore[no-untyped-call]
    target_class = responses.MachineField
    match_subclasses = True

    def map_serializer_field(self, auto_schema: AutoSchema, direction: Any) -> Json:
        return TypeAdapter(responses.MachineSummary).json_schema()
