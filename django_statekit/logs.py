"""Error text goes on the job, where staff can read it. Logs get its type and traceback."""

import logging

from .conf import options
from .error_reports import report

logger = logging.getLogger("django_statekit")


def log_error(what: str, error: BaseException, level: int = logging.ERROR) -> None:
    report(logger, level, f"{what}: {type(error).__name__}", error, options().LOG_TRACEBACKS)
