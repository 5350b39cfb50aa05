"""Daphne, a Celery worker and a script, each in a process of its own, joined by Redis."""

import json
import os
import socket
import subprocess
import sys
from uuid import uuid4

import pytest
from django.db import connection

pytest.importorskip("channels_redis")
redis = pytest.importorskip("redis")
client = pytest.importorskip("websockets.sync.client")

REDIS_URL = os.environ.get("STATEKIT_REDIS_URL")
pytestmark = pytest.mark.skipif(not REDIS_URL, reason="STATEKIT_REDIS_URL is not set")

SEND = """
import django, tests.live.worker
django.setup()
from tests.live.models import Parcel
Parcel.objects.get().send({!r})
"""


@pytest.fixture
def start(transactional_db):
    prefix, processes = f"statekit-live-{uuid4().hex}", []
    env = os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.live.settings",
        "STATEKIT_INHERITED_DEFAULT": connection.settings_dict["NAME"],
        "STATEKIT_LIVE_PREFIX": prefix,
    }

    def start(*arguments, **options):
        processes.append(subprocess.Popen([sys.executable, *arguments], env=env, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait(60)
    with redis.Redis.from_url(REDIS_URL) as server:
        for key in server.scan_iter(f"{prefix}*"):
            server.delete(key)


@pytest.fixture
def port(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        fd = listener.fileno()
        start("-m", "daphne", "--fd", str(fd), "tests.live.asgi:application", pass_fds=[fd])
        return listener.getsockname()[1]


def test_a_workers_transition_reaches_a_real_socket(parcel, cookie, start, port):
    def follow(query="", cookie=cookie):
        url, headers = f"ws://127.0.0.1:{port}/sharing/1/{query}", {"Cookie": cookie}
        return client.connect(url, additional_headers=headers, open_timeout=60, proxy=None)

    def heard(stream):
        return json.loads(stream.recv(60))

    with follow() as stream:
        assert heard(stream)["version"] == 1
        assert start("-c", SEND.format("scan")).wait(60) == 0
        assert heard(stream)["outputs"] == [{"name": "progress", "payload": {"at": None}}]
        assert start("-c", SEND.format("drop")).wait(60) == 0
        assert heard(stream)["target"] == "at_door"
        # Started only now, so that nothing but its own notification can bring the timer's step.
        start("-m", "celery", "-A", "tests.live.worker", "worker", "-c", "1", "--without-mingle")
        fired = heard(stream)
        assert (fired["version"], fired["target"]) == (4, "delivered")
        assert fired["actor"]["kind"] == "system"
    with follow("?after=2") as stream:
        assert [heard(stream)["version"] for _ in range(2)] == [3, 4]
    with pytest.raises(Exception, match="HTTP 403"), follow(cookie="a=b"):
        pass
