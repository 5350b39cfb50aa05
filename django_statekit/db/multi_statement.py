"""Sends several statements in one round trip, when no query log or wrapper is installed."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.db import IntegrityError, OperationalError

from django_statekit.conf import options

from .patches import is_patched, is_tested, is_tested_django

_CANCEL_TIMEOUT = 5


class MultiStatementConnection:
    """One connection of the driver's, reached through Django's cursors."""

    begin: str
    commit: tuple[str, ...]
    # Whether statements that are on their way can be stopped, when their caller is interrupted.
    can_cancel = False

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.driver = connection.connection
        # Another backend may have work to do for each cursor, such as choosing a tenant.
        is_djangos = type(connection).__module__.startswith("django.")
        self.is_usable = is_djangos and is_tested_django() and self._can_join()
        self.has_sent = False

    def send(self, statements: Sequence[str], parameters: Sequence[Any]) -> list[Any]:
        """The last one's rows. After an error, `has_sent` says whether the first ran."""
        self.has_sent = False
        with self.connection.cursor() as cursor:
            self._execute(cursor, "; ".join(statements), parameters, len(statements))
            return list(cursor.fetchall()) if statements[-1].startswith("SELECT") else []

    def is_ready(self) -> bool:
        return True

    def can_begin(self) -> bool:
        return True

    def note_transaction(self, is_open: bool) -> None:
        """Tell the driver what it has not seen for itself."""

    def _can_join(self) -> bool:
        raise NotImplementedError

    def _execute(self, cursor: Any, text: str, parameters: Sequence[Any], count: int) -> None:
        raise NotImplementedError


class _PostgreSQL(MultiStatementConnection):
    begin, commit, can_cancel = "BEGIN", ("COMMIT",), True
    _IDLE, _ACTIVE, _IN_TRANSACTION = range(3)  # libpq's statuses

    def is_ready(self) -> bool:
        return not self.driver.pgconn.pipeline_status  # A pipeline takes one statement at a time.

    def can_begin(self) -> bool:
        driver = self.driver
        return driver.isolation_level is driver.read_only is driver.deferrable is None

    def note_transaction(self, is_open: bool) -> None:
        # The public setter refuses inside a transaction. `iterator()` goes by this.
        self.driver._autocommit = not is_open

    def _can_join(self) -> bool:
        """psycopg 3.2 or later, with client-side binding, which is Django's default."""
        cursor = self.driver.cursor_factory
        name = f"{cursor.__module__}.{cursor.__name__}"
        is_default = name == "django.db.backends.postgresql.base.Cursor"
        if not (is_default and hasattr(self.driver, "cancel_safe")):
            return False
        return is_tested("psycopg", self.connection.Database.__version__)

    def _execute(self, cursor: Any, text: str, parameters: Sequence[Any], count: int) -> None:
        try:
            cursor.execute(text, parameters)
        except BaseException:
            status = self.driver.pgconn.transaction_status
            self.has_sent = status not in (self._IDLE, self._IN_TRANSACTION)
            if status == self._ACTIVE:
                # Such as by a task's time limit. A write that is waiting would go on to commit.
                with suppress(self.driver.Error):
                    self.driver.cancel_safe(timeout=_CANCEL_TIMEOUT)
            raise
        self.has_sent = True
        for _ in range(count - 1):
            cursor.cursor.nextset()


class _MySQL(MultiStatementConnection):
    """Saves three round trips of six, which counts once the database is across a network."""

    # As Django does it. After BEGIN, a deadlock would leave later statements to commit one by one.
    begin, commit = "SET autocommit = 0", ("COMMIT", "SET autocommit = 1")

    def _can_join(self) -> bool:
        is_allowed = self.connection.settings_dict["OPTIONS"].get("multi_statements", True)
        return bool(type(self.driver).__module__ == "MySQLdb.connections" and is_allowed)

    def _execute(self, cursor: Any, text: str, parameters: Sequence[Any], count: int) -> None:
        try:
            cursor.execute(text, parameters)
            self.has_sent = True
            next_result = cursor.nextset
            for _ in range(count - 1):
                next_result()
        except BaseException as error:
            try:
                cursor.close()  # Reads the results still to come, which would block a rollback.
            except self.driver.Error:
                self.has_sent = True
            # Django reclassifies these only for the first statement.
            codes = cursor.codes_for_integrityerror
            if isinstance(error, OperationalError) and error.args and error.args[0] in codes:
                raise IntegrityError(*error.args) from error
            raise


_BY_VENDOR = {"postgresql": _PostgreSQL, "mysql": _MySQL}


def multi_statement(connection: Any) -> MultiStatementConnection | None:
    """None where a query log, a wrapper or a patched `cursor()` could tell the difference."""
    if connection.vendor not in _BY_VENDOR or connection.connection is None:
        return None
    is_watched = connection.execute_wrappers or connection.queries_logged
    if is_watched or is_patched(connection, "cursor", "_cursor"):
        return None
    joiner: MultiStatementConnection | None = getattr(connection, "statekit_multi_statement", None)
    if not (joiner and joiner.driver is connection.connection):
        joiner = connection.statekit_multi_statement = _BY_VENDOR[connection.vendor](connection)
    return joiner if joiner.is_usable and joiner.is_ready() and options().JOIN_STATEMENTS else None
