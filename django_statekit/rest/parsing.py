"""Reading a request's body, headers and query, with a clear error for each bad value."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig, SuspiciousOperation
from django.core.handlers.asgi import ASGIRequest
from django.db.models import Q, QuerySet
from django.http import QueryDict, RawPostDataException
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from rest_framework.exceptions import ParseError, UnsupportedMediaType
from rest_framework.parsers import BaseParser
from rest_framework.request import Request

from django_statekit.charts import limits
from django_statekit.charts.codecs import describe, errors_by_field
from django_statekit.charts.errors import EventRefused
from django_statekit.charts.snapshot import known_path
from django_statekit.facade import REASON_LENGTH, BoundMachine, assigned_events, assigned_to
from django_statekit.presentation import whole_number

from .errors import BadRequest, LengthRequired
from .event_forms import CLICK

# Room for a payload at its own limit with every character escaped.
BODY_SIZE = 8 * limits.PAYLOAD_SIZE
BULK_SIZE = 500
KEY_LENGTH = 255
STATES_IN_FILTER = 50
# A proxy that compresses may weaken a tag, or add a suffix inside or after its quotes.
VERSION_TAG = '(?:W/)?"?([0-9]{1,18})(?:[-;:][^",]+)?(?:"(?:[-;:][^",]+)?)?'

_Id = Annotated[
    str,
    Field(max_length=255),
    BeforeValidator(lambda id: str(id) if type(id) is int else id, int | str),
]


class BulkRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    ids: Annotated[list[_Id], Field(min_length=1, max_length=BULK_SIZE)]
    payload: Any = None
    reason: Annotated[str, Field(max_length=REASON_LENGTH)] = ""


class LimitedParser(BaseParser):
    """Wraps one of the project's parsers, and refuses a body that would crash it.

    With no parser, it refuses every media type. DRF would do that itself, but would then raise
    again while it renders the browsable page.
    """

    def __init__(self, parser: BaseParser | None = None) -> None:
        self.parser = parser
        self.media_type = parser.media_type if parser else "*/*"

    def parse(self, stream: Any, media_type: Any = None, parser_context: Any = None) -> Any:
        if self.parser is None:
            raise UnsupportedMediaType(media_type)
        if _length(parser_context["request"]) > BODY_SIZE:
            raise _too_large(BODY_SIZE)
        try:
            return self.parser.parse(stream, media_type, parser_context)
        except RecursionError:
            raise ParseError(f"The body nests deeper than {limits.VALUE_DEPTH} levels.") from None
        except (SuspiciousOperation, LookupError, ValueError):
            raise ParseError(f"The body cannot be read as {self.media_type}.") from None


def _too_large(limit: int) -> ParseError:
    return ParseError(f"The body is larger than the limit of {limit // 1024} KiB.")


def _length(request: Request) -> int:
    return whole_number(str(request.META.get("CONTENT_LENGTH"))) or 0


def fill_in_length(request: Request) -> None:
    """DRF takes a body with no Content-Length for an empty one. Chunked and HTTP/2 omit it."""
    if _length(request):
        return
    http, meta = request._request, request.META
    declared = meta.pop("CONTENT_LENGTH", "")
    try:
        body = http.body
    except RequestDataTooBig:
        raise _too_large(min(BODY_SIZE, settings.DATA_UPLOAD_MAX_MEMORY_SIZE or 0)) from None
    except RawPostDataException:
        raise LengthRequired from None
    if not body and not isinstance(http, ASGIRequest):
        # Under WSGI, Django reads only as far as Content-Length.
        is_http2 = not meta.get("SERVER_PROTOCOL", "HTTP/1").startswith("HTTP/1")
        if meta.get("wsgi.input_terminated"):
            body = http._body = meta["wsgi.input"].read(BODY_SIZE + 1)
        elif "HTTP_TRANSFER_ENCODING" in meta or (declared != "0" and (declared or is_http2)):
            raise LengthRequired
    meta["CONTENT_LENGTH"] = str(len(body))


def payload(request: Request) -> Any:
    """No body is no payload. A form is an object of strings, with a list for a repeated name."""
    if not _length(request):
        return None
    data = request.data
    if not isinstance(data, QueryDict):
        return data
    if request.FILES:
        raise ParseError("A payload cannot hold a file. Upload it first, and send its id.")
    empty_form = f"\r\n--{(request.content_params or {}).get('boundary', '')}--\r\n"
    if not data and _length(request) > len(empty_form):
        # Django skips what it cannot parse, and DRF ignores a form that middleware has consumed.
        raise ParseError(f"The body cannot be read as {request.content_type}.")
    form = {name: found[0] if len(found) == 1 else found for name, found in data.lists()}
    form.pop("csrfmiddlewaretoken", None)
    return form or None


def click(request: Request) -> str:
    """What the browsable page's form adds to its body. Empty for any other body."""
    data = request.data if _length(request) else None
    return str(data.get(CLICK, "")) if isinstance(data, QueryDict) else ""


def bulk_request(body: Any) -> BulkRequest:
    try:
        return BulkRequest.model_validate(body or {})
    except ValidationError as error:
        errors = errors_by_field(error)
        message = f"The body is not valid: {describe(errors)}"
        raise EventRefused(message, "invalid_payload", errors=errors) from None


def idempotency_key(request: Request) -> str:
    key = request.headers.get("Idempotency-Key") or click(request)
    if len(key) > KEY_LENGTH:
        raise BadRequest(f"Idempotency-Key is longer than the limit of {KEY_LENGTH} characters.")
    return key


def expected_version(request: Request, current: int) -> int | None:
    """The version in `If-Match`. A weak tag counts, since compression weakens a strong one."""
    header = request.headers.get("If-Match", "*").strip()
    if header == "*":
        return None
    tags = (re.fullmatch(VERSION_TAG, tag.strip()) for tag in header.split(","))
    versions = [int(tag[1]) for tag in tags if tag]
    if not versions:
        message = "If-Match names no version. Send the ETag of the row's state, or its version."
        raise EventRefused(message, "version_conflict")
    return current if current in versions else max(versions)


def holds_tag(request: Request, tag: str) -> bool:
    """Whether `If-None-Match` names a tag of ours, which no other of ours can start with."""
    held = (each.strip() for each in request.headers.get("If-None-Match", "").split(","))
    bare = tag.strip('"')
    return any(each == "*" or each.removeprefix("W/").lstrip('"').startswith(bare) for each in held)


def query_number(request: Request, name: str, default: int, least: int) -> int:
    value = whole_number(request.query_params.get(name, str(default)))
    if value is None or value < least:
        raise BadRequest(f'"{name}" must be a whole number from {least} up, of at most 18 digits.')
    return value


def filter_by_assignment(
    rows: QuerySet[Any], machines: Mapping[str, BoundMachine], request: Request
) -> QuerySet[Any]:
    """Where no event is assigned, the parameter is left to the project's own filters."""
    values = set(request.query_params.getlist("assigned")) - {""}
    assigning = [bound for bound in machines.values() if assigned_events(bound.machine)]
    if not values or not assigning:
        return rows
    if values != {"me"}:
        raise BadRequest('"assigned" can only be "me".')
    return assigned_to(rows, assigning, request.user)


def filter_by_state(
    rows: QuerySet[Any], machines: Mapping[str, BoundMachine], query: QueryDict
) -> QuerySet[Any]:
    """A repeated parameter means any of its values, and "a|b" means both regions' states."""
    for name, bound in machines.items():
        values = [value.split("|") for value in query.getlist(name) if value]
        if sum(map(len, values)) > STATES_IN_FILTER:
            raise BadRequest(f'"{name}" lists more than the limit of {STATES_IN_FILTER} states.')
        wanted = Q()
        for paths in values:
            try:
                known = [known_path(bound.machine.chart, path) for path in paths]
            except ValueError as unknown:
                raise BadRequest(str(unknown)) from None
            wanted |= Q(*((f"{name}__matches", path) for path in known))
        if wanted:
            rows = rows.filter(wanted)
    return rows
