"""The endpoints of a viewset whose model has a machine."""

import json
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from django.core.exceptions import (
    NON_FIELD_ERRORS,
    ImproperlyConfigured,
    ObjectDoesNotExist,
    PermissionDenied,
)
from django.db import IntegrityError, connections, router, transaction
from django.db.models import Model, QuerySet
from django.http import Http404
from rest_framework import exceptions
from rest_framework.decorators import action
from rest_framework.generics import GenericAPIView
from rest_framework.permissions import SAFE_METHODS, DjangoModelPermissions
from rest_framework.renderers import BrowsableAPIRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import ModelSerializer, Serializer
from rest_framework.settings import api_settings
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import set_rollback

from django_statekit import presentation
from django_statekit.charts.definition import Event
from django_statekit.charts.errors import EventRefused
from django_statekit.columns import digest
from django_statekit.facade import (
    BoundMachine,
    SendRequest,
    access,
    all_rows,
    check_deferred_constraints,
    machine_of,
    machines_of,
    send_in_chunks,
    write_database,
)
from django_statekit.logs import log_error
from django_statekit.machine import Machine
from django_statekit.models import Handle
from django_statekit.rejections import BROKEN_RULE, REJECTIONS, messages_by_field, was_applied

from . import errors, parsing, prefer, responses
from .browsable import with_events
from .event_forms import BrowsableForm, event_serializer
from .lookups import find_together

PAGE_SIZE = 100
LARGEST_PAGE = 500

SENDING = {"machine_send", "machine_send_many"}
ACTIONS = {"machine_state", "machine_history", "machine_chart", *SENDING}

_EVENT_PATH = "events/(?P<event>.+?)"


# It has no docstring, which DRF would publish as the description of a project's endpoints. It
# extends the view class so that it works on either side of a viewset in a list of bases.
class StateMachineViewSetMixin(GenericAPIView[Any]):
    state_fields: Sequence[str] | None = None
    """The machines that the endpoints serve. By default, all of the model's."""

    history_payloads: bool | Collection[str] = False
    """The events whose payloads history shows. True stands for all public events."""

    longest_wait = 10
    """The most seconds that `Prefer: wait` gets. A waiting request holds a thread. 0 for none."""

    action_map: dict[str, str]
    detail: bool

    @action(detail=True, url_path="state", url_name="state")
    def machine_state(self, request: Request, **kwargs: Any) -> Response:
        """The row's state, the events open to you and its pending deadlines."""
        return self._answer(Handle(self._machine(), self._row()), Response(), {})

    @action(detail=True, url_path="history", url_name="history")
    def machine_history(self, request: Request, **kwargs: Any) -> Response:
        """The row's steps, oldest first."""
        handle = Handle(self._machine(), self._row())
        if not presentation.may_view(request.user, type(handle.instance), handle.instance):
            raise exceptions.PermissionDenied("You do not have permission to read this history.")
        limit = min(parsing.query_number(request, "limit", PAGE_SIZE, 1), LARGEST_PAGE)
        page = presentation.read_history(
            handle, parsing.query_number(request, "after", 0, 0), limit
        )
        next_url = replace_query_param(request.build_absolute_uri(), "after", page.last)
        body: responses.HistoryPage = {
            "results": [
                presentation.show_entry(handle.machine, entry, self.history_payloads)
                for entry in page.entries
            ],
            "next": next_url if page.last < handle.version else None,
            "pruned": page.pruned,
        }
        return Response(body)

    @action(detail=False, url_path="chart", url_name="chart")
    def machine_chart(self, request: Request, **kwargs: Any) -> Response:
        """The states, the public events and the transitions between them."""
        return Response(responses.chart(self._machine().machine))

    @action(["get", "post"], detail=True, url_path=_EVENT_PATH, url_name="event")
    def machine_send(self, request: Request, event: str, **kwargs: Any) -> Response:
        """Send the event, with the body as its payload."""
        handle = Handle(self._machine(), self._row())
        row = handle.instance
        self._require_permission(handle.bound, event, row)
        if request.method != "POST":
            refusal = handle.refusal(event, actor=request.user, external=True)
            shown_refusal = refusal and errors.refusal_body(refusal)
            return Response({**responses.event(handle.machine, event), "refusal": shown_refusal})
        payload, reason = self._payload_and_reason()
        version = handle.version
        try:
            entry = handle.send(
                event,
                payload,
                actor=request.user,
                key=parsing.idempotency_key(request),
                reason=reason,
                version=parsing.expected_version(request, version),
                external=True,
            )
        except ObjectDoesNotExist:
            if all_rows(type(row), write_database(row)).filter(pk=row.pk).exists():
                raise
            raise Http404 from None
        except REJECTIONS as error:
            rejection = errors.rejection_body(event, payload, error)
            if rejection is None or was_applied(handle, event, version):
                raise
            log_error(f'"{event}" on {handle.bound.label} could not be stored', error)
            return errors.respond(rejection)
        assert entry
        shown = presentation.show_entry(handle.machine, entry, self.history_payloads)
        response = Response(status=202 if entry.deferred else 200)
        return self._answer(handle, response, {"entry": shown, "replayed": entry.replayed})

    def event_form(self) -> BrowsableForm | None:
        """For the browsable page of a public event. It is bound if the request came from it."""
        return self._form if self._serves(SENDING) else None

    @cached_property
    def _form(self) -> BrowsableForm | None:
        if not (machine := self._machine_of_event()):
            return None
        return BrowsableForm(machine, self.kwargs["event"], None, is_bulk=not self.detail)

    def _machine_of_event(self) -> Machine | None:
        with suppress(errors.BadRequest):
            return self._machine().machine if self._event() else None
        return None

    def _posted_form(self) -> dict[str, Any] | None:
        """The values of the browsable page's form, if that is what the body is."""
        if not parsing.click(self.request):
            return None
        machine, event, data = self._machine().machine, self.kwargs["event"], self.request.data
        self._form = BrowsableForm(machine, event, data, is_bulk=not self.detail)
        return self._form.values()

    def _payload_and_reason(self) -> tuple[Any, str]:
        if values := self._posted_form():
            return values["payload"], values["reason"]
        return parsing.payload(self.request), self.request.query_params.get("reason", "")

    def _answer(self, handle: Handle, response: Response, more: dict[str, Any]) -> Response:
        """Give the response the row's state, as it is after any wait that the caller prefers."""
        request = self.request

        def show_state() -> None:
            state = responses.row_state(handle, request.user)
            response.data = {**state, **more}
            for name, value in _state_headers(state).items():
                response[name] = value
            if request.method != "POST":
                is_known = parsing.holds_tag(request, response["ETag"])
                response.status_code, response.data = (304, None) if is_known else (200, state)

        show_state()
        if seconds := prefer.seconds_to_wait(request, self.longest_wait):
            response["Preference-Applied"] = f"wait={seconds}"
            prefer.after_waiting(handle, seconds, show_state)
        return response

    @action(["get", "post"], detail=False, url_path=_EVENT_PATH, url_name="bulk-event")
    def machine_send_many(self, request: Request, event: str, **kwargs: Any) -> Response:
        """Send the event to each of the listed rows. One row's refusal does not stop the rest."""
        bound = self._machine()
        access.known_event(bound.machine, event, external=True)
        if request.method != "POST":
            return Response(responses.event(bound.machine, event))
        if "If-Match" in request.headers:
            raise errors.BadRequest("If-Match names one row's version. Send to that row instead.")
        bulk = parsing.bulk_request(self._posted_form() or parsing.payload(request))
        key = parsing.idempotency_key(request)
        rows, refused = self._permitted_rows(bound, event, bulk.ids)
        if not rows and any(each["code"] == "not_permitted" for each in refused.values()):
            message = f'You do not have permission to send "{event}" to any of these rows.'
            raise EventRefused(message, "not_permitted")
        bound.machine.parse(event, bulk.payload)
        send_request = SendRequest(
            bound, event, bulk.payload, request.user, key, bulk.reason, external=True
        )
        applied, deferred, failed = 0, 0, []
        for given, outcome in self._send_to(rows, send_request).items():
            if isinstance(outcome, EventRefused):
                refused[given] = errors.refusal_body(outcome)
            elif isinstance(outcome, Http404):
                refused[given] = errors.NO_SUCH_ROW
            elif isinstance(outcome, Exception):
                log_error(f'"{event}" on {bound.label} {given} failed', outcome)
                if rejection := errors.rejection_body(event, bulk.payload, outcome):
                    refused[given] = rejection
                else:
                    failed.append(given)
            else:
                applied += 1
                deferred += bool(getattr(outcome, "deferred", False))
        return Response(responses.bulk_outcome(applied, deferred, refused, failed))

    def _send_to(self, rows: dict[str, Model], send_request: SendRequest) -> dict[str, object]:
        """Each row's entry or error, by the id that it was given as."""
        if not rows:
            return {}
        ids = {send_request.bound.key_of(row): given for given, row in rows.items()}
        db, keys = write_database(next(iter(rows.values()))), [row.pk for row in rows.values()]
        chosen = all_rows(self.get_queryset().model, db).filter(pk__in=keys)
        outcomes: dict[Any, object] = dict.fromkeys(ids, Http404())  # for one deleted meanwhile
        for chunk in send_in_chunks(chosen, send_request):
            outcomes |= chunk
        return {ids[key]: outcome for key, outcome in outcomes.items()}

    @cached_property
    def machine_model(self) -> type[Model]:
        # Prefer the attribute: `get_queryset` may need a user, who is not authenticated yet.
        rows: Any = self.get_queryset() if self.queryset is None else self.queryset
        model: type[Model] = rows.model
        return model

    def bound_machines(self) -> dict[str, BoundMachine]:
        model = self.machine_model
        names = self.state_fields or [bound.name for bound in machines_of(model)]
        if not names:
            raise ImproperlyConfigured(
                f"{type(self).__name__} serves {model.__name__}, which has no StateField."
            )
        return {name: machine_of(model, name) for name in names}

    def _machine(self) -> BoundMachine:
        """The machine that `?field=` names, or else the first one that has the event."""
        machines = self.bound_machines()
        if (name := self.request.query_params.get("field")) is not None:
            if name not in machines:
                raise errors.BadRequest(f'"field" must be one of: {", ".join(machines)}.')
            return machines[name]
        event, served = self.kwargs.get("event"), list(machines.values())
        return next((b for b in served if event in access.public_events(b.machine)), served[0])

    def _row(self) -> Model:
        if "\0" in str(self.kwargs.get(self.lookup_url_kwarg or self.lookup_field)):
            raise Http404  # PostgreSQL would raise.
        row: Model = self.get_object()
        return row

    def _checked(self, row: Model | None) -> Model:
        if row is None:
            raise Http404
        self.check_object_permissions(self.request, row)
        return row

    def _require_permission(self, bound: BoundMachine, event: str, row: Model) -> None:
        """`send` checks again under the lock. This keeps callers with no right from locking."""
        machine, user = bound.machine, self.request.user
        access.known_event(machine, event, external=True)
        has_key = "Idempotency-Key" in self.request.headers
        if not (has_key and presentation.may_repeat(Handle(bound, row), event, user)):
            access.require_permission(machine, event, user, row, external=True)

    def _permitted_rows(
        self, bound: BoundMachine, event: str, ids: Sequence[str]
    ) -> tuple[dict[str, Model], dict[str, responses.ErrorBody]]:
        """What `get_object` finds for each id, since a project may keep its access rules there."""
        rows: dict[str, Model] = {}
        refused: dict[str, responses.ErrorBody] = {}
        from_url, found = self.kwargs, find_together(self, ids)
        for given in dict.fromkeys(ids):
            self.kwargs = {**from_url, self.lookup_url_kwarg or self.lookup_field: given}
            try:
                row = self._checked(found[given]) if given in found else self._row()
                self._require_permission(bound, event, row)
                rows[given] = row
            except EventRefused as refusal:
                refused[given] = errors.refusal_body(refusal)
            except (Http404, exceptions.NotFound):
                refused[given] = errors.NO_SUCH_ROW
            except (PermissionDenied, exceptions.PermissionDenied, exceptions.NotAuthenticated):
                detail = "You do not have permission to change this row."
                refused[given] = {"code": "not_permitted", "detail": detail}
        self.kwargs = from_url
        return rows, refused

    def _serves(self, actions: set[str]) -> bool:
        # Unlike `action`, this also holds for OPTIONS and for the browsable page's forms.
        return not actions.isdisjoint(getattr(self, "action_map", {}).values())

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        if not self._serves(SENDING):
            return super().initial(request, *args, **kwargs)
        parsers = [*(request.parsers or ()), None]
        request.parsers = [parsing.LimitedParser(parser) for parser in parsers]
        # Set on the instance, so that it also wraps a project's own `get_permissions`.
        own = self.get_permissions
        vars(self)["get_permissions"] = lambda: [_for_event(p, self._event) for p in own()]
        try:
            parsing.fill_in_length(request)  # First, since the CSRF check reads the body.
        finally:
            super().initial(request, *args, **kwargs)  # Its errors take precedence.

    def _event(self) -> Event | None:
        declared = self._machine().machine.events.get(self.kwargs["event"])
        return declared if declared and declared.public else None

    def get_serializer(self, *args: Any, **kwargs: Any) -> Any:
        if self._serves(SENDING):
            # OPTIONS and the browsable page would offer the model's fields as the event's.
            if machine := self._machine_of_event():
                return event_serializer(machine, self.kwargs["event"], is_bulk=not self.detail)
            return Serializer()
        serializer = super().get_serializer(*args, **kwargs)
        if "data" in kwargs and isinstance(serializer, ModelSerializer):
            # Not in `perform_create`, which projects override and which may start outside work.
            vars(serializer)["save"] = partial(_save_or_explain, serializer, serializer.save)
        return serializer

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        renderer, media_type = super().perform_content_negotiation(request, force)
        if isinstance(renderer, BrowsableAPIRenderer):
            usual: type = type(renderer)
            renderer = with_events(usual)()
        return renderer, media_type

    def filter_queryset(self, queryset: Any) -> Any:
        is_list = not getattr(self, "detail", False) and isinstance(queryset, QuerySet)
        if is_list and issubclass(queryset.model, self.machine_model):
            machines = self.bound_machines()
            queryset = parsing.filter_by_state(queryset, machines, self.request.query_params)
            queryset = parsing.filter_by_assignment(queryset, machines, self.request)
        return super().filter_queryset(queryset)

    def finalize_response(
        self, request: Request, response: Response, *args: Any, **kwargs: Any
    ) -> Response:
        if request.method not in SAFE_METHODS and response.status_code < 400:
            response = self._refusal_of_commit(request) or response
        return super().finalize_response(request, response, *args, **kwargs)

    def _refusal_of_commit(self, request: Request) -> Response | None:
        """Under `ATOMIC_REQUESTS` a deferred constraint would fail after the view has answered."""
        try:
            for connection in connections.all(initialized_only=True):
                is_open = connection.in_atomic_block and not connection.get_rollback()
                if is_open and connection.settings_dict["ATOMIC_REQUESTS"]:
                    check_deferred_constraints(connection.alias)
        except IntegrityError as error:
            set_rollback()
            log_error(f"{type(self).__name__} could not store a request", error, logging.WARNING)
            if not self._serves(SENDING):
                return self.handle_exception(_invalid(error))
            payload = parsing.payload(request) if self.detail else None
            rejection = errors.rejection_body(self.kwargs["event"], payload, error)
            assert rejection
            return errors.respond(rejection)
        return None

    def handle_exception(self, exc: Exception) -> Response:
        is_ours = self._serves(ACTIONS) or isinstance(exc, errors.BadRequest)
        if is_ours and isinstance(exc, EventRefused):
            # DRF's handler would roll an atomic request back, and with it the overdue timers.
            return errors.respond(errors.refusal_body(exc))
        response = super().handle_exception(exc)
        data = getattr(response, "data", None)
        if is_ours and isinstance(data, dict) and "detail" in data:
            response.data = {"code": errors.code_of(exc), **data}
        return response


def _state_headers(state: responses.RowState) -> dict[str, str]:
    # The open events can change while the version stands still, so the tag covers the body too.
    tag = f'"{state["version"]}-{digest(json.dumps(state))[:16]}"'
    return {"ETag": tag, "Cache-Control": "private, no-cache"}


def _for_event(permission: Any, find_event: Callable[[], Event | None]) -> Any:
    """`DjangoModelPermissions` takes every POST for a new row. Have it ask for the event's own.

    The request stays a POST, so that every other class still treats it as a write.
    """
    for operand in ("op1", "op2"):  # of classes joined by &, | or ~
        if hasattr(permission, operand):
            _for_event(getattr(permission, operand), find_event)
    if isinstance(permission, DjangoModelPermissions):
        by_method, event = permission.perms_map, find_event()
        needed = list(by_method.get("GET", ()))
        if event and not event.has_own_rule:
            needed = list(by_method.get("PATCH", DjangoModelPermissions.perms_map["PATCH"]))
        elif event and isinstance(event.permission, str):
            needed.append(event.permission.replace("%", "%%"))
        permission.perms_map = {**by_method, "POST": needed}
    return permission


def _save_or_explain(serializer: Any, save: Callable[..., Any], **values: Any) -> Any:
    """Turn what the model or the database rejects into a 400, with nothing stored."""
    model, row = serializer.Meta.model, serializer.instance
    hints = {} if row is None else {"instance": row}
    db = router.db_for_write(model, **hints)
    committed: list[bool] = []
    try:
        with transaction.atomic(using=db):
            transaction.on_commit(lambda: committed.append(True), using=db)
            return save(**values)
    except BROKEN_RULE as error:
        if committed:
            raise  # It came from an `on_commit` callback, and the row is stored.
        log_error(f"{model.__name__} could not be stored", error, logging.WARNING)
        raise _invalid(error) from error


def _invalid(error: Exception) -> exceptions.ValidationError:
    messages = messages_by_field(error)
    if NON_FIELD_ERRORS in messages:
        messages[api_settings.NON_FIELD_ERRORS_KEY] = messages.pop(NON_FIELD_ERRORS)
    return exceptions.ValidationError(messages)
