"""The `STATEKIT` setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from .charts.errors import suggestion
from .middleware import Middleware


@dataclass(frozen=True)
class Options:
    SWEEP_INTERVAL: int = 5
    HORIZON: float = 60
    CONCURRENCY: int | None = None
    STEP_TIMEOUT: float = 20
    QUEUE: str | None = None
    DATABASES: Sequence[str] | None = None
    MIDDLEWARE: Sequence[str | Middleware] = ()
    METRICS: str | None = None
    LOG_TRACEBACKS: bool = False
    JOIN_STATEMENTS: bool = True

    def __post_init__(self) -> None:
        # django-celery-beat stores intervals as whole seconds.
        interval = self.SWEEP_INTERVAL
        if not isinstance(interval, int | float) or interval < 1 or interval % 1:
            raise _bad("SWEEP_INTERVAL", "a whole number of seconds, from 1 up")
        if not isinstance(self.HORIZON, int | float) or self.HORIZON < 0:
            raise _bad("HORIZON", "a number of seconds, from 0 up")
        if self.CONCURRENCY is not None and (
            type(self.CONCURRENCY) is not int or self.CONCURRENCY < 1
        ):
            raise _bad("CONCURRENCY", "a whole number of calls, from 1 up")
        if not isinstance(self.STEP_TIMEOUT, int | float) or not self.STEP_TIMEOUT > 0:
            raise _bad("STEP_TIMEOUT", "a number of seconds above 0")
        if not isinstance(self.MIDDLEWARE, list | tuple):
            raise _bad("MIDDLEWARE", "a list of middleware or of dotted paths to it")
        if not set(self.DATABASES or ()) <= settings.DATABASES.keys():
            raise _bad("DATABASES", "a list of aliases from the DATABASES setting")

    @cached_property
    def middleware(self) -> tuple[Middleware, ...]:
        return tuple(import_string(m) if isinstance(m, str) else m for m in self.MIDDLEWARE)


def _bad(name: str, expected: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(f'STATEKIT["{name}"] must be {expected}.')


@cache
def options() -> Options:
    given = getattr(settings, "STATEKIT", {})
    known = Options.__dataclass_fields__
    for name in given.keys() - known.keys():
        raise ImproperlyConfigured(f'STATEKIT has no option "{name}".{suggestion(name, known)}')
    return Options(**given)


@receiver(setting_changed)
def _forget(setting: str, **kwargs: Any) -> None:
    if setting == "STATEKIT":
        options.cache_clear()
