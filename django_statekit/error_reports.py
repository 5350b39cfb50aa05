"""Reporting an error with its type and its lines, but without its text or any variable."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType, FunctionType, TracebackType
from typing import Any

_TEXT = "(text left out, since it may hold private data)"
_MOST_ERRORS = 50  # of causes and group members together


def report(
    logger: logging.Logger, level: int, message: str, error: BaseException, with_data: bool = False
) -> None:
    """Log an error. From the level ERROR up, also send it to Sentry."""
    if not logger.isEnabledFor(level):
        return
    with reportable(error, with_data) as shown:
        logger.log(level, message, exc_info=shown, stacklevel=2)
        # Sentry 3 makes no event of a log record unless asked. If it has, it drops this second one.
        if level >= logging.ERROR and (sentry := sys.modules.get("sentry_sdk")):
            sentry.capture_exception(shown, contexts={"statekit": {"message": message}})


@contextmanager
def reportable(
    error: BaseException | None, with_data: bool = False
) -> Iterator[BaseException | None]:
    """The `exc_info` to log inside the block. Given none, Sentry sends the stack's variables."""
    if with_data or error is None:
        yield error
    elif sentry := sys.modules.get("sentry_sdk"):
        with sentry.new_scope() as scope:
            scope.add_event_processor(_drop_data)
            yield without_data(error)
    else:
        yield without_data(error)


def _drop_data(event: dict[str, Any], hint: object) -> dict[str, Any]:
    """Breadcrumbs have the parameters of recent queries, and a request's body is a payload."""
    event.pop("breadcrumbs", None)
    event.get("request", {}).pop("data", None)
    return event


def without_data(error: BaseException) -> Exception:
    """A copy with the same type names, causes and lines."""
    return _copy(error, set())


def _copy(error: BaseException, seen: set[int]) -> Exception:
    seen.add(id(error))

    def is_wanted(other: BaseException) -> bool:
        return id(other) not in seen and len(seen) < _MOST_ERRORS

    grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    members = [_copy(member, seen) for member in grouped if is_wanted(member)]
    kind = type(error)
    if members:
        copy = _namesake(kind.__module__, kind.__qualname__, ExceptionGroup)(_TEXT, members)
    else:
        copy = _namesake(kind.__module__, kind.__qualname__, Exception)(_TEXT)
    if error.__cause__ is not None and is_wanted(error.__cause__):
        copy.__cause__ = _copy(error.__cause__, seen)
    elif error.__context__ is not None and not error.__suppress_context__:
        copy.__context__ = _copy(error.__context__, seen) if is_wanted(error.__context__) else None
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        line = line or frame.f_code.co_firstlineno
        copy.__traceback__ = TracebackType(copy.__traceback__, _empty_frame(frame, line), 0, line)
    return copy


@lru_cache(maxsize=1024)
def _namesake(module: str, name: str, base: type[Exception]) -> type[Exception]:
    """Not a subclass of the error's own class, whose methods expect the data."""
    return type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name})


def _never_run() -> Iterator[None]:
    yield


def _empty_frame(frame: FrameType, line: int) -> FrameType:
    """A generator that has not started has a frame with no variables and no caller."""
    code = _never_run.__code__.replace(
        co_filename=frame.f_code.co_filename,
        co_name=frame.f_code.co_name,
        co_qualname=frame.f_code.co_qualname,
        co_firstlineno=line,
    )
    names = {"__name__": frame.f_globals.get("__name__")}
    empty: FrameType = FunctionType(code, names)().gi_frame
    return empty
