"""Sending SQL in few round trips: on PostgreSQL, one to lock a row and one to write and commit."""

from collections.abc import Sequence
from itertools import chain
from types import FunctionType
from typing import Any

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import Atomic

from .multi_statement import MultiStatementConnection, multi_statement


class _Savepoint(str):
    """Its name is used again, but Django must tell each use apart to drop the right callbacks."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def _is_unpatched() -> bool:
    """Query caches patch `Atomic`, and must see every block begin and end."""
    enter, leave = vars(Atomic)["__enter__"], vars(Atomic)["__exit__"]
    is_plain = type(enter) is type(leave) is FunctionType
    return is_plain and enter.__globals__ is leave.__globals__ is vars(transaction)


class Transaction(Atomic):
    """`atomic()`, opened along with the `read` that must come first, and closed with a `write`.

    It keeps Django's books as `Atomic` does, and leaves every rollback to that class.
    """

    def __init__(self, connection: Any) -> None:
        super().__init__(connection.alias, savepoint=True, durable=False)
        self.connection = connection
        self.line: MultiStatementConnection | None = None
        # Each is emptied once it has been sent.
        self.opening = ""
        self.closing: tuple[str, ...] = ()

    def __enter__(self) -> None:
        connection = self.connection
        connection.close_if_health_check_failed()
        self.is_outermost = not connection.in_atomic_block and connection.get_autocommit()
        line = multi_statement(connection) if _is_unpatched() else None
        if line and self.is_outermost and line.can_begin():
            connection.in_atomic_block = connection.commit_on_exit = True
            connection.autocommit = connection.needs_rollback = False
            self.opening, self.closing = line.begin, line.commit
        elif line and connection.in_atomic_block and not connection.needs_rollback:
            name = _Savepoint(f"statekit_{len(connection.savepoint_ids)}")
            connection.savepoint_ids.append(name)
            self.opening, self.closing = f"SAVEPOINT {name}", (f"RELEASE SAVEPOINT {name}",)
        else:
            return super().__enter__()
        self.line = line
        connection.atomic_blocks.append(self)
        return None

    def __exit__(self, *exception: Any) -> None:
        connection, line = self.connection, self.line
        is_unopened_savepoint = self.opening and not self.is_outermost
        if not line or (self.closing and not is_unopened_savepoint):
            return super().__exit__(*exception)
        connection.atomic_blocks.pop()
        if self.is_outermost:
            line.note_transaction(False)
            connection.in_atomic_block = connection.errors_occurred = False
            connection.autocommit = True
            connection.run_and_clear_commit_hooks()
        else:
            connection.savepoint_ids.pop()
        return None

    def open_with(self, line: MultiStatementConnection, sql: str, parameters: Sequence[Any]) -> Any:
        try:
            return line.send((self.opening, sql), parameters)
        finally:
            if line.has_sent:
                self.opening = ""
                line.note_transaction(True)


def read(connection: BaseDatabaseWrapper, sql: str, parameters: Sequence[Any]) -> list[Any]:
    block = connection.atomic_blocks[-1] if connection.atomic_blocks else None
    if isinstance(block, Transaction) and block.line and block.opening:
        cursor = block.open_with(block.line, sql, parameters)
    elif block and (line := multi_statement(connection)):
        cursor = line.send((sql,), parameters)
    else:
        with connection.cursor() as cursor:
            cursor.execute(sql, parameters)
            return list(cursor.fetchall())
    return list(cursor.fetchall())


def write(
    connection: BaseDatabaseWrapper,
    statements: Sequence[str],
    parameters: Sequence[Sequence[Any]],
    *,
    last: bool = False,
) -> None:
    """Run statements that do not depend on each other. `last` may close the `Transaction`."""
    block = connection.atomic_blocks[-1] if connection.atomic_blocks else None
    together = list(chain.from_iterable(parameters))
    if last and isinstance(block, Transaction) and block.line:
        if block.line.can_cancel:
            block.line.send((*statements, *block.closing), together)
        else:
            block.line.send(tuple(statements), together)
            block.line.send(block.closing, ())
        block.closing = ()
    elif block and (line := multi_statement(connection)):
        line.send(tuple(statements), together)
    elif connection.vendor == "postgresql":
        *others, final = statements
        parts = ", ".join([f"w{n} AS ({sql})" for n, sql in enumerate(others)])
        with connection.cursor() as cursor:
            cursor.execute(f"WITH {parts} {final}" if others else final, together)
    else:
        with connection.cursor() as cursor:
            for sql, values in zip(statements, parameters, strict=True):
                cursor.execute(sql, values)
