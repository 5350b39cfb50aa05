"""Follows the tutorial and the README in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}
BY_HAND = ("pip ", "make ", "createsuperuser", "runserver")

ADMIN_PAGE = """
from django.contrib.auth.models import User
from django.test import Client
client = Client(headers={"host": "localhost"})
client.force_login(User.objects.create_superuser("ada"))
print(client.get("/admin/shop/order/1/change/").content.decode())
"""

DECLINED_PAYMENT = """
from django_statekit import Executor, Machine, VirtualClock
from shop.models import Order, order_machine
options = order_machine.xstate_options()
options["services"] = {"charge_card": lambda call: 1 / 0}
clock = VirtualClock()
machine = Machine.from_xstate(order_machine.to_xstate(), **options)
order = Executor(machine, clock=clock, instance=Order())
if order.snapshot.value == "cart":
    order.send("checkout")
clock.advance(6)
order.send("pay")
for seconds in (3, 1):
    clock.advance(seconds)
    print(order.snapshot.value)
"""
EXPIRES_ON_TIME = "awaiting_payment.ready\nexpired\n"


class Reader:
    def __init__(self, folder):
        self.folder = folder
        self.runner = None
        self.last_code = ""

    def command(self, line):
        program, *arguments = shlex.split(line, comments=True)
        arguments = [sys.executable, *(["-m", "django"] * (program == "django-admin")), *arguments]
        options = {"cwd": self.folder, "env": ENVIRONMENT, "text": True}
        if "--watch" in arguments:
            self.runner = subprocess.Popen(arguments, **options)
            return ""
        finished = subprocess.run(arguments, capture_output=True, **options)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    def shell(self, code):
        return self.command(f"python manage.py shell --no-imports -c {shlex.quote(code)}")

    def wait_for(self, code, expected):
        give_up = time.monotonic() + 60
        while (printed := self.shell(code)) != expected and time.monotonic() < give_up:
            time.sleep(1)
        assert printed == expected

    def follow(self, page):
        for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
            if language == "console":
                for line in block.splitlines():
                    if not any(word in line for word in BY_HAND):
                        self.command(line.removeprefix("$ "))
            elif language == "py":
                name, _, at_end = block.splitlines()[0].removeprefix("# ").partition(",")
                with (self.folder / name).open("a" if at_end else "w") as file:
                    file.write(block)
            elif language == "python":
                printed = self.shell(block).splitlines()
                assert set(re.findall(r"print\(.*\)  # (.*)", block)) <= set(printed)
                self.last_code = block
            else:
                self.wait_for(self.last_code, block)


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    if reader.runner:
        reader.runner.terminate()
        reader.runner.wait()


def test_the_tutorial_ends_with_a_fired_timer_and_an_admin_page(reader):
    reader.follow(ROOT / "docs" / "tutorial.md")
    assert "The cart is empty." in reader.shell(ADMIN_PAGE)
    assert reader.shell(DECLINED_PAYMENT) == EXPIRES_ON_TIME


def test_the_readme_ends_with_a_charge_a_fired_timer_and_an_admin_page(reader):
    reader.command("django-admin startproject mysite .")
    reader.command("python manage.py startapp shop")
    reader.follow(ROOT / "README.md")
    states = (
        "from shop.models import Order; print(*(o.state for o in Order.objects.order_by('pk')))"
    )
    reader.wait_for(states, "paid expired\n")
    assert "charge_card" in reader.shell(ADMIN_PAGE)
    assert reader.shell(DECLINED_PAYMENT) == EXPIRES_ON_TIME
