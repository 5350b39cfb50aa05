"""Runs each line of stdin as a command in a fork, which spares starting Django every time."""

import gc
import json
import os
import sys
import traceback
from importlib import import_module
from io import StringIO

import django
from django.apps import apps
from django.conf import Settings, settings
from django.core.management import execute_from_command_line
from django.db import connections, router

settings.configure(
    INSTALLED_APPS=["django_statekit"], DATABASES={"default": {"ENGINE": sys.argv[1]}}
)
django.setup()
for name in (
    "django.core.management.commands.makemigrations",
    "django.core.management.commands.shell",
    "django_statekit.management.commands.statekit",
    "django_statekit.migrations.0001_initial",
    "django_statekit.migrations.0002_upgrade",
    "django_statekit.testing",
):
    import_module(name)
gc.disable()


def run(folder, args):
    os.chdir(folder)
    sys.path.insert(0, folder)
    settings._wrapped = Settings("project_settings")
    del connections["default"], connections.settings
    connections._settings = None
    vars(router).pop("routers", None)
    apps.set_installed_apps(settings.INSTALLED_APPS)
    execute_from_command_line(["manage.py", *args])


for line in sys.stdin:
    folder, args, answers, log = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdin, status = StringIO(answers), 0
    try:
        run(folder, args)
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    connections.close_all()
    os._exit(status)
