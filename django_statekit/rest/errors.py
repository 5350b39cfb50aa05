"""Every error as a code and a sentence."""

from django.core.exceptions import PermissionDenied
from django.db import DataError, IntegrityError
from django.http import Http404
from rest_framework import exceptions
from rest_framework.response import Response

from django_statekit.charts.errors import Code, EventRefused, Stranded, Unstorable

from .bodies import ErrorBody

STATUSES: dict[Code, int] = {
    "invalid_payload": 400,
    "not_permitted": 403,
    "unknown_event": 404,
    "wrong_state": 409,
    "guard_failed": 409,
    "version_conflict": 412,
    "key_reused": 422,
}

# What a step raises when an action copies a payload to a place that it does not fit.
DOES_NOT_FIT = (Unstorable, DataError, IntegrityError, OverflowError)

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


def code_of(error: Exception) -> str:
    known = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return next(known, getattr(error, "default_code", "error"))


def problem(refusal: EventRefused) -> ErrorBody:
    if isinstance(refusal, Stranded):
        # Its own message is for developers, and may quote the context.
        detail = "This row does not fit the current chart. An administrator must repair it."
        return {"code": refusal.code, "detail": detail}
    if refusal.code == "invalid_payload":
        return {"code": refusal.code, "detail": str(refusal), "errors": refusal.errors}
    return {"code": refusal.code, "detail": str(refusal)}


def refused(refusal: EventRefused) -> Response:
    return Response(problem(refusal), STATUSES[refusal.code])
