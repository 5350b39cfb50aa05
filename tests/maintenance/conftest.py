from io import StringIO

import pytest
from django.core.management import call_command

from tests.migrating.conftest import project, shop, small_pages  # noqa: F401


@pytest.fixture
def statekit():
    """Runs a subcommand on the default database. What it printed is also kept in `.output`."""

    def run(subcommand, *args, **options):
        out = StringIO()
        try:
            options = {"database": "default", "stdout": out, **options}
            call_command("statekit", subcommand, *map(str, args), **options)
        finally:
            run.output = out.getvalue()
        return run.output

    return run
