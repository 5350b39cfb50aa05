"""The socket: it follows a row's history by version."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from channels.auth import get_user
from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer
from django.apps import apps
from django.contrib.auth import SESSION_KEY
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db.models import Model, QuerySet
from django.http import QueryDict

from django_statekit import presentation
from django_statekit.facade import for_writing, machine_of, own_data
from django_statekit.logs import log_error
from django_statekit.models import Entry, Handle

from . import notifications

PAGE_SIZE = 100

Message = dict[str, Any]


class CloseSocket(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        self.status = status
        self.message = {"type": "error", "code": code, "detail": detail}


def _not_permitted() -> CloseSocket:
    # One answer for both, so that a stranger cannot learn which rows exist.
    return CloseSocket(4403, "not_permitted", "The row is gone, or you may not view it.")


class StateConsumer(AsyncJsonWebsocketConsumer):
    """Set options in a subclass or pass them to `as_asgi`. The route captures `lookup_field`."""

    queryset: QuerySet[Any] | None = None
    lookup_field = "pk"
    field: str | None = None
    outputs: Collection[str] = ()
    payloads: bool | Collection[str] = False
    poll_interval: float = 10
    reconnect_after: float = 60

    # Channels would listen on the layer itself, and drop the socket whenever that failed.
    channel_layer_alias = ""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        for name, value in options.items():
            if not hasattr(self, name):
                raise TypeError(f'{type(self).__name__} has no option "{name}".')
            setattr(self, name, value)
        self._tasks: list[asyncio.Task[None]] = []
        self._version: int | None = None
        self._run = ""
        self._by_session = False
        self._opened_at = time.monotonic()

    def get_queryset(self, user: Any) -> QuerySet[Any]:
        """The rows that this user can follow. It is asked again before every read."""
        if self.queryset is None:
            raise ImproperlyConfigured(f"Give {type(self).__name__} a queryset.")
        return self.queryset.all()

    def may_view(self, user: Any, instance: Model) -> bool:
        """By default, whoever holds the model's view or change permission."""
        return presentation.may_view(user, type(instance), instance)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def connect(self) -> None:
        if not apps.is_installed("django_statekit.live"):
            raise ImproperlyConfigured('Add "django_statekit.live" to INSTALLED_APPS.')
        try:
            group = await database_sync_to_async(self._authorize)()
        except CloseSocket:
            return await self.close()
        await self.accept()
        notified = asyncio.Event()
        self._tasks += map(
            asyncio.create_task, (notifications.listen(group, notified), self._stream(notified))
        )

    async def receive(self, *args: Any, **kwargs: Any) -> None:
        """Clients' messages are ignored. Events are sent through REST or a view."""

    def _authorize(self) -> str:
        user = self.scope.get("user", AnonymousUser())
        handle = self._handle(user)
        session: Any = self.scope.get("session", {})
        self._by_session = session.get(SESSION_KEY) == str(getattr(user, "pk", None))
        return notifications.group_of(handle.bound.label, handle.bound.object_id(handle.instance))

    async def _stream(self, notified: asyncio.Event) -> None:
        try:
            self._version = self._requested_version()
            while True:
                notified.clear()
                self._require_recent_handshake()
                user = await self._current_user()
                messages, has_more = await database_sync_to_async(self._read)(user)
                for message in messages:
                    await self.send_json(message)
                if not has_more:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self.poll_interval):
                            await notified.wait()
        except CloseSocket as closing:
            await self.send_json(closing.message)
            await self.close(closing.status)
        except Exception as error:
            log_error("A socket could not read its row", error)
            await self.close(4500)

    def _requested_version(self) -> int | None:
        after = QueryDict(self.scope.get("query_string")).get("after")
        if after is None:
            return None
        if (version := presentation.whole_number(after)) is None:
            raise CloseSocket(4400, "invalid_request", '"after" must be a version, from 0 up.')
        return version

    def _require_recent_handshake(self) -> None:
        """Only the project's middleware can check its own token, and only at a handshake."""
        if not self._by_session and time.monotonic() - self._opened_at > self.reconnect_after:
            raise CloseSocket(4401, "reconnect", "Connect again, with your last version.")

    async def _current_user(self) -> Any:
        """Loaded afresh: a user caches permissions, and a session can end."""
        user = self.scope.get("user", AnonymousUser())
        if self._by_session:
            session = self.scope["session"]
            fresh: Any = {"session": session.__class__(session.session_key)}
            return await get_user(fresh)
        if not isinstance(user, Model):
            return user
        found = user._meta.default_manager.filter(pk=user.pk)  # type: ignore[union-attr]
        current = await database_sync_to_async(found.first)()
        return current if current and getattr(current, "is_active", True) else AnonymousUser()

    def _handle(self, user: Any) -> Handle:
        rows, key = self.get_queryset(user), self.scope["url_route"]["kwargs"][self.lookup_field]
        # A replica may not yet have the step that a notification is about.
        rows = for_writing(rows)
        if "\0" in str(key):
            raise _not_permitted()
        try:
            row = rows.get(**{self.lookup_field: key})
        except (rows.model.DoesNotExist, ValueError, ValidationError):
            raise _not_permitted() from None
        if not self.may_view(user, row):
            raise _not_permitted()
        return Handle(machine_of(rows.model, self.field), row)

    def _read(self, user: Any) -> tuple[list[Message], bool]:
        """The next messages for the client, and whether more are waiting."""
        handle = self._handle(user)
        run = own_data(handle.bound, handle.instance).get("run", "")
        if self._run not in ("", run) or (self._version or 0) > handle.version:
            detail = "The row was replaced or restored. Connect again without a version."
            raise CloseSocket(4409, "version_conflict", detail)
        self._run = run
        state = {"type": "state", **presentation.show_state(handle)}
        if self._version is None:
            self._version = handle.version
            return [state], False
        page = presentation.read_history(handle, self._version, PAGE_SIZE)
        messages = [self._transition(handle, entry) for entry in page.entries]
        if page.pruned:
            gap = {"type": "gap", "first": self._version + 1, "last": self._version + page.pruned}
            messages = [gap, *(messages or [state])]
        self._version = page.last
        return messages, page.last < handle.version

    def _transition(self, handle: Handle, entry: Entry) -> Message:
        outputs = [
            {"name": name, "payload": presentation.as_json(payload)}
            for name, payload in entry.outputs or ()
            if presentation.is_listed(name, self.outputs)
        ]
        shown = presentation.show_entry(handle.machine, entry, self.payloads)
        return {"type": "transition", **shown, "outputs": outputs}
