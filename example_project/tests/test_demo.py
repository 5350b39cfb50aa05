import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from django.core.management import call_command

from shop.models import Order

DEMO = [sys.executable, Path(__file__).parent.parent / "demo.py"]


@pytest.fixture
def demo(shared_database, monkeypatch, tmp_path):
    monkeypatch.setenv("DEMO_DIR", str(tmp_path))
    monkeypatch.setenv("PORT", "0")
    monkeypatch.delenv("BROKER_URL", raising=False)
    with subprocess.Popen(DEMO, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        yield process
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_the_demo_serves_works_and_stops(demo, capsys):
    port = next(found[1] for line in demo.stdout if (found := re.search(r"127.0.0.1:(\d+)", line)))
    call_command("send_webhook", "--port", port)
    assert re.findall(r'200 .*"replayed": (\w+)', capsys.readouterr().out) == ["false", "true"]

    # This process does not reach the demo's broker, so the charge needs beat's sweep too.
    order = Order.objects.create()
    order.send("checkout")
    order.send("pay")
    give_up = time.monotonic() + 90
    while order.state == "awaiting_payment.charging" and time.monotonic() < give_up:
        time.sleep(0.2)
        order.refresh_from_db()
    assert order.state == "fulfilment.packing"

    demo.terminate()
    assert demo.wait(60) == 0
    with pytest.raises(ProcessLookupError):
        os.killpg(demo.pid, 0)


def test_a_taken_port_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("PORT", port := str(taken.getsockname()[1]))
        result = subprocess.run(DEMO, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert f"Cannot listen on PORT={port}" in result.stderr
