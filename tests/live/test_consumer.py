import asyncio
import json
import threading
import time
from contextlib import asynccontextmanager
from functools import wraps
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from channels.testing import WebsocketCommunicator
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session

from django_statekit import Final, Invoke, Machine, State
from django_statekit.jobs import inline_worker
from django_statekit.live import consumer, notifications
from django_statekit.models import Entry
from django_statekit.signals import entry_recorded, post_transition
from tests.app.models import Thing
from tests.live.asgi import application, routes
from tests.live.models import Parcel


@pytest.fixture(autouse=True)
def _installed(settings, transactional_db):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "django_statekit.live"]
    yield
    post_transition.disconnect(notifications.notify)
    entry_recorded.disconnect(notifications.notify)


def in_a_loop(test):
    @wraps(test)
    def run(**fixtures):
        async_to_sync(test)(**fixtures)

    return run


def communicator(path, cookie):
    return WebsocketCommunicator(application, path, [(b"cookie", cookie.encode())])


@asynccontextmanager
async def opened(socket):
    assert (await socket.connect(10))[0]
    yield socket
    await socket.disconnect(timeout=10)


def follow(path, cookie):
    return opened(communicator(path, cookie))


async def heard(socket):
    return await socket.receive_json_from(10)


async def ending(socket):
    return (await heard(socket))["code"], (await socket.receive_output(10))["code"]


@pytest.mark.parametrize(
    "layers", [{}, {"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}}]
)
@in_a_loop
async def test_it_tells_the_state_and_then_each_step(parcel, cookie, settings, layers):
    settings.CHANNEL_LAYERS = layers
    async with follow("/plain/1/", cookie) as socket:
        state = {"type": "state", "state": "moving", "label": "Moving", "version": 1}
        assert await heard(socket) == state
        await socket.send_to(bytes_data=b"\xff")
        assert await socket.receive_nothing()
        await parcel.asend("scan", "payload-secret")
        step = await heard(socket)
        assert (step["type"], step["event"], step["version"]) == ("transition", "scan", 2)
        assert "secret" not in json.dumps(step)
    assert not notifications._in_process


@in_a_loop
async def test_only_what_the_project_names_is_shared(parcel, cookie):
    await parcel.asend("scan", "depot")
    async with follow("/sharing/1/?after=1", cookie) as socket:
        step = await heard(socket)
    assert step["payload"] == "depot"
    assert step["outputs"] == [{"name": "progress", "payload": {"at": "depot"}}]


@in_a_loop
async def test_it_resumes_with_no_gap_or_repeat_while_the_row_moves(parcel, cookie, monkeypatch):
    monkeypatch.setattr(consumer, "PAGE_SIZE", 3)

    async def scan(times):
        for _ in range(times):
            await parcel.asend("scan")

    await scan(10)
    moving, versions = asyncio.create_task(scan(20)), [0]
    for count in (8, 1, 22):
        async with follow(f"/plain/1/?after={versions[-1]}", cookie) as socket:
            versions += [(await heard(socket))["version"] for _ in range(count)]
    await moving
    assert versions == list(range(32))


@pytest.mark.parametrize(("pruned", "following"), [(3, "transition"), (4, "state")])
@in_a_loop
async def test_pruned_history_is_announced_as_a_gap(parcel, cookie, pruned, following):
    for _ in range(3):
        await parcel.asend("scan")
    await Entry.objects.filter(version__lte=pruned).adelete()
    async with follow("/plain/1/?after=1", cookie) as socket:
        assert await heard(socket) == {"type": "gap", "first": 2, "last": pruned}
        message = await heard(socket)
        assert (message["type"], message["version"]) == (following, 4)
        assert await socket.receive_nothing()


@in_a_loop
async def test_a_lost_notification_is_made_up_by_the_poll(parcel, cookie):
    post_transition.disconnect(notifications.notify)
    async with follow("/polling/1/", cookie) as socket:
        await heard(socket)
        assert await socket.receive_nothing()
        await parcel.asend("scan")
        assert (await heard(socket))["version"] == 2


@in_a_loop
async def test_strangers_and_missing_rows_are_turned_away_alike(parcel, viewer, cookie):
    async def is_refused(key, cookie):
        socket = communicator(f"/plain/{key}/", cookie)
        connected, _ = await socket.connect(10)
        await socket.disconnect()
        return not connected

    await Parcel.objects.acreate(pk=2, hidden=True)
    assert await is_refused(1, "")
    for key in (2, 3, "x", "%00", "9" * 30):
        assert await is_refused(key, cookie)
    await viewer.user_permissions.aclear()
    assert await is_refused(1, cookie)


REVOCATIONS = {
    "permission": lambda: User.user_permissions.through.objects.all().delete(),
    "deactivated": lambda: User.objects.update(is_active=False),
    "password": lambda: User.objects.update(password="changed"),
    "logout": lambda: Session.objects.all().delete(),
    "queryset": lambda: Parcel.objects.update(hidden=True),
}


@pytest.mark.parametrize("how", REVOCATIONS)
@in_a_loop
async def test_the_right_to_view_is_checked_before_each_read(parcel, cookie, how):
    async with follow("/plain/1/", cookie) as socket:
        await heard(socket)
        await sync_to_async(REVOCATIONS[how])()
        await parcel.asend("scan")
        assert await ending(socket) == ("not_permitted", 4403)


@in_a_loop
async def test_a_user_without_a_session_is_checked_again_too(parcel, viewer):
    socket = WebsocketCommunicator(routes, "/plain/1/")
    socket.scope["user"] = viewer
    async with opened(socket):
        assert (await heard(socket))["type"] == "state"
        await sync_to_async(REVOCATIONS["permission"])()
        await parcel.asend("scan")
        assert await ending(socket) == ("not_permitted", 4403)


@in_a_loop
async def test_only_a_socket_without_a_session_has_to_shake_hands_again(
    parcel, viewer, cookie, monkeypatch
):
    by_token = WebsocketCommunicator(routes, "/plain/1/")
    by_token.scope["user"] = viewer
    async with opened(by_token), follow("/plain/1/", cookie) as by_session:
        await heard(by_token)
        await heard(by_session)
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 61)
        monkeypatch.setattr(consumer, "time", later)
        await parcel.asend("scan")
        assert await ending(by_token) == ("reconnect", 4401)
        assert (await heard(by_session))["event"] == "scan"


@in_a_loop
async def test_a_compensation_arrives_without_a_poll(viewer, mount):
    def reset(call):
        raise ConnectionResetError

    charge = Invoke(reset, name="charge", compensate=lambda call: None)
    states = {"charging": State(invoke=charge, on={"cancel": "cancelled"}), "cancelled": Final()}
    mount(Machine("m", initial="charging", states=states))
    row, run_due = await Thing.objects.acreate(), sync_to_async(inline_worker.run_due)
    await run_due("default")
    await row.asend("cancel")
    socket = WebsocketCommunicator(
        consumer.StateConsumer.as_asgi(queryset=Thing.objects.all(), poll_interval=600), "/"
    )
    socket.scope.update(user=viewer, url_route={"kwargs": {"pk": row.pk}})
    await User.objects.aupdate(is_superuser=True)
    await viewer.arefresh_from_db()
    async with opened(socket):
        assert (await heard(socket))["state"] == "cancelled"
        assert await socket.receive_nothing()
        await run_due("default")
        entry = await heard(socket)
    assert (entry["event"], entry["outcome"]) == (
        "statekit.compensate.charging.charge",
        "succeeded",
    )


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        *((f"after={v}", ("invalid_request", 4400)) for v in ("x", "-1", "%ff", "9" * 30)),
        ("after=2", ("version_conflict", 4409)),
    ],
)
@in_a_loop
async def test_a_version_that_cannot_be_resumed_from(parcel, cookie, query, expected):
    async with follow(f"/plain/1/?{query}", cookie) as socket:
        assert await ending(socket) == expected


@in_a_loop
async def test_a_new_row_with_the_same_key_does_not_continue_the_stream(parcel, cookie):
    @sync_to_async
    def replace():
        parcel.delete()
        Parcel.objects.create(pk=1).send("scan")

    async with follow("/plain/1/", cookie) as socket:
        await heard(socket)
        await replace()
        assert await ending(socket) == ("version_conflict", 4409)


class BrokenLayer:
    def __init__(self, hangs):
        self.hangs = hangs
        self.published = threading.Event()

    async def fail(self, *args):
        if self.hangs:
            await asyncio.Future()
        raise ConnectionError

    async def group_send(self, group, message):
        self.published.set()
        await self.fail()

    new_channel = group_add = group_discard = receive = fail


@pytest.mark.parametrize("hangs", [False, True])
@in_a_loop
async def test_a_dead_layer_stops_neither_sends_nor_sockets(parcel, cookie, monkeypatch, hangs):
    layer = BrokenLayer(hangs)
    monkeypatch.setattr(notifications, "get_channel_layer", lambda: layer)
    monkeypatch.setattr(notifications, "_publisher", notifications._Publisher())
    # A send that waited for this would run into the test's own time limit.
    monkeypatch.setattr(notifications, "TIMEOUT", 3600)
    async with follow("/polling/1/", cookie) as socket:
        await heard(socket)
        await parcel.asend("scan")
        assert (await heard(socket))["version"] == 2
        assert layer.published.wait(10)
        monkeypatch.setattr(notifications, "TIMEOUT", 0)


@in_a_loop
async def test_an_idle_timeout_is_not_taken_for_an_outage(monkeypatch, caplog):
    async def time_out(channel):
        await asyncio.sleep(0.6)
        raise ConnectionError

    layer, notified = AsyncMock(receive=time_out), asyncio.Event()
    monkeypatch.setattr(notifications, "get_channel_layer", lambda: layer)
    monkeypatch.setattr(notifications, "TIMEOUT", 0.5)
    listening = asyncio.create_task(notifications.listen("group", notified))
    for _ in range(2):
        await notified.wait()
        notified.clear()
    listening.cancel()
    await asyncio.gather(listening, return_exceptions=True)
    assert (layer.group_add.await_count, layer.group_discard.await_count) == (2, 1)
    assert "no channel layer" not in caplog.text
