"""What a job keeps of its errors, and of its arguments once it has finished: never a secret."""

import traceback
from collections.abc import Iterator
from typing import Any

from django_statekit.charts.values import conceal, scrub

from .phases import JobState

_TEXT_LENGTH = 6000
_MESSAGE_LENGTH = 2000
_MASK = "**********"


def error_text(job: JobState, error: BaseException) -> str:
    """For `last_error`: the error's own line, then as much of the end of its traceback as fits."""
    summary = _masked(job, traceback.format_exception_only(error))[:_MESSAGE_LENGTH]
    details = _masked(job, traceback.format_exception(error)) if error.__traceback__ else ""
    return scrub(f"{summary}\n{details[len(summary) - _TEXT_LENGTH :]}".strip())


def error_payload(job: JobState, error: BaseException) -> dict[str, Any]:
    """For `on_error` and history."""
    message = _masked(job, [str(error)])[:_MESSAGE_LENGTH]
    return {"type": type(error).__name__, "message": scrub(message)}


def without_secrets(job: JobState) -> JobState:
    if not any(_secrets([job.data, job.result])):
        return job
    # An error may quote a part of a secret, which no search would find, so only its type stays.
    result = {"value": conceal(job.result["value"])} if "value" in job.result else {}
    if "compensation" in job.result:
        result["compensation"] = {"outcome": job.result["compensation"]["outcome"]}
    error_type = job.last_error.partition("\n")[0].partition(":")[0]
    return job._replace(data=conceal(job.data), result=result, last_error=error_type)


def _masked(job: JobState, lines: list[str]) -> str:
    text = "".join(lines)
    # Longest first, since one secret may contain another.
    for secret in sorted(_secrets([job.data, job.result]), key=len, reverse=True):
        text = text.replace(secret, _MASK).replace(repr(secret)[1:-1], _MASK)
    return text


def _secrets(stored: Any) -> Iterator[str]:
    if type(stored) is dict and stored.keys() == {"$secret"}:
        if stored["$secret"]:
            yield stored["$secret"]
    elif type(stored) in (dict, list):
        for item in stored.values() if type(stored) is dict else stored:
            yield from _secrets(item)
