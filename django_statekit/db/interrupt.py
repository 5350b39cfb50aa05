"""Ending the transaction of a thread that hangs, so that its locks are released."""

import os
import socket
import sqlite3
from contextlib import suppress
from typing import Any

from django.db import Error, connections


def end_transaction(connection: Any) -> None:
    """`connection` is another thread's. If that thread ever wakes, it can commit nothing."""
    driver = connection.connection
    if driver is None:
        return
    with suppress(Error, connection.Database.Error, OSError):  # It may have just been closed.
        if connection.vendor == "postgresql":
            _cut_socket(connection, driver)
        elif connection.vendor == "mysql":
            _kill_session(connection, driver)
        else:
            driver.interrupt()
            driver.set_authorizer(_allow_only_rollback)
            driver.rollback()


def _cut_socket(connection: Any, driver: Any) -> None:
    # Unlike pg_terminate_backend(), this also works behind a connection pooler.
    with socket.socket(fileno=os.dup(driver.fileno())) as duplicate:
        try:
            driver.cancel()  # A server that is running a query does not notice a closed socket.
        finally:
            duplicate.shutdown(socket.SHUT_RDWR)
    if connection.pool:
        connection.pool.putconn(driver)


def _kill_session(connection: Any, driver: Any) -> None:
    own = connections.create_connection(connection.alias)
    try:
        with own.cursor() as cursor:
            cursor.execute("KILL CONNECTION %s", [driver.thread_id()])
    finally:
        own.close()


def _allow_only_rollback(action: int, operation: str | None, *details: object) -> int:
    is_rollback = action == sqlite3.SQLITE_TRANSACTION and operation == "ROLLBACK"
    return sqlite3.SQLITE_OK if is_rollback else sqlite3.SQLITE_DENY
