"""Every error as a code and a sentence."""

from django.core.exceptions import PermissionDenied
from django.http import Http404
from rest_framework import exceptions
from rest_framework.response import Response

from django_statekit.charts.errors import EventRefused, Stranded
from django_statekit.rejections import BROKEN_RULE, REJECTIONS, explain, messages_by_field

from .responses import ErrorBody

STATUSES: dict[str, int] = {
    "invalid_payload": 400,
    "not_permitted": 403,
    "unknown_event": 404,
    "wrong_state": 409,
    "guard_failed": 409,
    "invalid_row": 409,
    "too_many_deferred": 409,
    "version_conflict": 412,
    "key_reused": 422,
}

NO_SUCH_ROW: ErrorBody = {"code": "not_found", "detail": "There is no such row."}

_CODES: dict[type[Exception], str] = {
    Http404: "not_found",
    PermissionDenied: "not_permitted",
    exceptions.PermissionDenied: "not_permitted",
    exceptions.NotAuthenticated: "not_permitted",
    exceptions.ParseError: "invalid_payload",
}


class BadRequest(exceptions.APIException):
    """A header or query value is wrong."""

    status_code = 400
    default_code = "invalid_request"


class LengthRequired(exceptions.APIException):
    status_code = 411
    default_code = "length_required"
    default_detail = "This server cannot read the body without a Content-Length header. Send one."


def code_of(error: Exception) -> str:
    known = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return next(known, getattr(error, "default_code", "error"))


def refusal_body(refusal: EventRefused) -> ErrorBody:
    if isinstance(refusal, Stranded):
        # Its own message is for developers, and may quote the context.
        detail = "This row does not fit the current chart. An administrator must repair it."
        return {"code": refusal.code, "detail": detail}
    if refusal.code == "invalid_payload" or refusal.errors:
        return {"code": refusal.code, "detail": str(refusal), "errors": refusal.errors}
    return {"code": refusal.code, "detail": str(refusal)}


def rejection_body(event: str, payload: object, error: Exception) -> ErrorBody | None:
    """For a row that could not be stored. None if the error is a fault of the project's code."""
    if not isinstance(error, BROKEN_RULE if payload is None else REJECTIONS):
        return None
    return {
        "code": "invalid_row" if payload is None else "invalid_payload",
        "detail": f'"{event}" was not applied. {explain(error)}',
        "errors": messages_by_field(error),
    }


def respond(body: ErrorBody) -> Response:
    return Response(body, STATUSES[body["code"]])
