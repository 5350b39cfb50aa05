"""The library's own migrations, on tables that are in use."""

import pytest

INTERRUPT = """
from django.core.management import call_command
from django.db import connection
def interrupt(execute, sql, *rest):
    if {word!r} in sql and sql.startswith(("ALTER", "CREATE")):
        raise KeyboardInterrupt
    return execute(sql, *rest)
with connection.execute_wrapper(interrupt):
    try:
        call_command("migrate", verbosity=0)
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize("word", ["ready_at", "statekit_job_limit"])
def test_an_interrupted_upgrade_can_be_run_again(project, word):
    project.models("")
    project.manage("migrate", "django_statekit", "0001")
    assert project.python(INTERRUPT.format(word=word)) == "interrupted"
    project.manage("migrate")
    project.manage("makemigrations", "django_statekit", "--check")
    project.manage("migrate", "django_statekit", "0001")
