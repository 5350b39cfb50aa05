"""A project in a folder, with a database of its own, driven through manage.py."""

import atexit
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from copy import copy
from functools import cache
from pathlib import Path
from textwrap import dedent
from uuid import uuid4

from django.db import connection

DOCS = Path(__file__).parents[2] / "docs"

IMPORTS = """
from datetime import timedelta
from django.db import models
from django_statekit import *
from django_statekit.models import StateField, StateMachineMixin
"""


def block(page, title):
    """The fenced block that starts with this comment."""
    return re.search(rf"```py\n(# {re.escape(title)}\n.*?)```", (DOCS / page).read_text(), re.S)[1]


@cache
def fork_server():
    script = Path(__file__).with_name("forking.py")
    server = subprocess.Popen(
        [sys.executable, "-P", script, connection.settings_dict["ENGINE"]],
        # Black would reformat each migration, which takes longer than the rest.
        env=os.environ | {"PYTHONPATH": str(DOCS.parent), "PATH": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


class Project:
    def __init__(self, folder, database):
        self.folder, self.database = folder, database
        (folder / "shop/migrations").mkdir(parents=True)
        self.write("shop/__init__.py", "")
        self.write("shop/migrations/__init__.py", "")
        # Or a file that is rewritten within a second may be read from its cache.
        for package in ("", "shop", "shop/migrations"):
            (folder / package / "__pycache__").touch()
        self.write(
            "project_settings.py",
            f"""
            DATABASES = {{"default": {database!r}}}
            INSTALLED_APPS = ["django_statekit", "shop"]
            DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
            SILENCED_SYSTEM_CHECKS = ["statekit.W003", "statekit.W101", "statekit.W102"]
            SECRET_KEY = "for tests only"
            """,
        )

    def write(self, path, text):
        (self.folder / path).write_text(dedent(text))

    def models(self, text):
        self.write("shop/models.py", IMPORTS + dedent(text))

    def migration(self, name, *operations):
        last = max(self.folder.glob("shop/migrations/0*.py")).stem
        self.write(
            f"shop/migrations/{name}.py",
            f"""
            from decimal import Decimal
            from django.db import migrations
            from django_statekit.operations import *
            class Migration(migrations.Migration):
                dependencies = [("shop", "{last}")]
                operations = [{", ".join(operations)}]
            """,
        )

    def start(self, *args):
        return subprocess.Popen(
            [sys.executable, "-m", "django", *args],
            cwd=self.folder,
            env=os.environ
            | {"DJANGO_SETTINGS_MODULE": "project_settings", "PYTHONPATH": str(DOCS.parent)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def manage(self, *args, answers="", status=0):
        """With no `answers`, a prompt fails the command."""
        server, log = fork_server(), self.folder / "output.txt"
        request = [str(self.folder), args, answers, str(log)]
        print(json.dumps(request), file=server.stdin, flush=True)
        found, output = int(server.stdout.readline()), log.read_text()
        assert found == status, output
        return output

    def copy(self):
        """The code as it is now, on the same database."""
        old = copy(self)
        old.folder = self.folder.with_name(f"{self.folder.name}-{uuid4().hex}")
        shutil.copytree(self.folder, old.folder, ignore=shutil.ignore_patterns("db.sqlite3*"))
        return old

    def python(self, code):
        return self.manage(
            "shell", "-v0", "-c", f"from shop.models import *\n{dedent(code)}"
        ).strip()


@contextmanager
def new_project(folder):
    given = connection.settings_dict
    database = {key: given[key] for key in ("ENGINE", "USER", "PASSWORD", "HOST", "PORT")}
    if connection.vendor == "sqlite":
        options = {
            "transaction_mode": "IMMEDIATE",
            "timeout": 60,
            "init_command": "PRAGMA synchronous=OFF",
        }
        yield Project(folder, database | {"NAME": str(folder / "db.sqlite3"), "OPTIONS": options})
        return
    name = f"test_statekit_project_{uuid4().hex}"
    with connection._nodb_cursor() as cursor:
        cursor.execute(f"CREATE DATABASE {name}")
    try:
        yield Project(folder, database | {"NAME": name})
    finally:
        with connection._nodb_cursor() as cursor:
            cursor.execute(f"DROP DATABASE {name}")
