"""Error text goes on the job, where staff can read it. Logs get its type, unless asked for more."""

import logging

from .conf import options

logger = logging.getLogger("django_statekit")


def log_error(what: str, error: BaseException, level: int = logging.ERROR) -> None:
    exc_info = error if options().LOG_TRACEBACKS else None
    logger.log(level, "%s: %s", what, type(error).__name__, exc_info=exc_info)
