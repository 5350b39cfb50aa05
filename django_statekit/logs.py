"""Error text goes on the job, where staff can read it. Logs get its type, unless asked for more."""

import logging
import traceback

from .charts.values import scrub
from .conf import options

logger = logging.getLogger("django_statekit")

_ERROR_LENGTH = 6000


def log_error(what: str, error: BaseException, level: int = logging.ERROR) -> None:
    exc_info = error if options().LOG_TRACEBACKS else None
    logger.log(level, "%s: %s", what, type(error).__name__, exc_info=exc_info)


def error_text(error: BaseException) -> str:
    """The error's own line, then as much of the end of its traceback as fits."""
    summary = "".join(traceback.format_exception_only(error))[: _ERROR_LENGTH // 3]
    details = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
    return scrub(f"{summary}\n{details[len(summary) - _ERROR_LENGTH :]}".strip())
