"""One log line per attempt."""

import logging
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from functools import partial
from typing import Any

from django_statekit.error_reports import reportable

from .call import Call, Proceed
from .outcomes import Failed, Outcome, Postponed, Retrying, Succeeded

logger = logging.getLogger("django_statekit.middleware")


@dataclass(frozen=True)
class Logging:
    """Log each attempt, at the level for how it ended.

    An error's text may hold private data, so it is left out unless `tracebacks` is set.
    """

    logger: logging.Logger | str = logger
    tracebacks: bool = False
    _: KW_ONLY
    success: int = logging.INFO
    postponed: int = logging.INFO
    retrying: int = logging.WARNING
    failure: int = logging.ERROR

    def __post_init__(self) -> None:
        for level in (self.success, self.postponed, self.retrying, self.failure):
            if type(level) is not int:
                raise TypeError(f"Logging takes levels such as logging.DEBUG, not {level!r}.")

    def __call__(self, call: Call, proceed: Proceed) -> Any:
        # Whether a failure is final is known only after the outer layers have had their say.
        call._notes.observers.append(partial(self._log, call, call.clock()))
        return proceed(call)

    def _log(self, call: Call, began: datetime, outcome: Outcome) -> None:
        duration = (call.clock() - began).total_seconds()
        error = outcome.error if isinstance(outcome, Retrying | Failed) else None
        error_type = None if error is None else type(error).__name__
        match outcome:
            case Succeeded():
                level, ending = self.success, "succeeded"
            case Postponed(delay=delay):
                level, ending = (
                    self.postponed,
                    f"postponed {delay.total_seconds():g}s, circuit open",
                )
            case Retrying(delay=delay):
                level = self.retrying
                ending = f"raised {error_type}, retrying in {delay.total_seconds():g}s"
            case Failed(gave_up=gave_up):
                why = "permanent" if gave_up is None else type(gave_up).__name__
                level, ending = self.failure, f"raised {error_type}, giving up: {why}"
        to = logging.getLogger(self.logger) if isinstance(self.logger, str) else self.logger
        with reportable(error, self.tracebacks) as shown:
            to.log(
                level,
                "%s %s: attempt %d of %d %s (%.3fs)",
                call.machine,
                call.name,
                call.attempt,
                call.retry.attempts,
                ending,
                duration,
                exc_info=shown,
                extra={
                    "machine": call.machine,
                    "invocation": call.name,
                    "key": call.key,
                    "attempt": call.attempt,
                    "duration": duration,
                    "error_type": error_type,
                    "permanent": isinstance(outcome, Failed) and outcome.gave_up is None,
                },
            )
