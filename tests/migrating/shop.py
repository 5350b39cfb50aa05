"""An order's chart that a test edits, and deploys through the real commands."""

import json
from textwrap import dedent, indent

MODELS = """
from dataclasses import dataclass, field as default
from decimal import Decimal
DAY, MINUTE = timedelta(days=1), timedelta(minutes=1)
def says(name):
    def function(given):
        print(name, given.instance.pk)
    function.__name__ = name
    return function
{extra}
machine = Machine("order", {chart})
{after}
class {model}(StateMachineMixin, models.Model):
    {field} = StateField(machine)
"""
SCRIPT = """
import json
from django.utils import timezone
from django_statekit.jobs.inline_worker import run_due
from django_statekit.models import Entry, Job
from django_statekit.testing import virtual_time
with virtual_time(timezone.now() + timedelta(days={days})) as clock:
{code}
"""


class Shop:
    def __init__(self, project):
        self.project, self.manage = project, project.manage

    def edit(self, chart, extra="", after="", model="Order", field="state"):
        parts = {"extra": dedent(extra), "after": dedent(after), "model": model, "field": field}
        self.project.models(MODELS.format(chart=chart, **parts))

    def deploy(self, *args, answers="", **options):
        """Returns what makemigrations and migrate said."""
        self.edit(*args, **options)
        return self.manage("makemigrations", answers=answers) + self.manage("migrate")

    def refused(self, *args, **options):
        """Make the migration with no answers. Returns why migrate then changes nothing."""
        self.edit(*args, **options)
        self.manage("makemigrations", "--check", status=1)
        self.manage("makemigrations", "--noinput")
        before = self.stored()
        said = self.manage("migrate", status=1)
        assert self.stored() == before
        return said

    def undo_last_makemigrations(self):
        self.last_migration().unlink()

    def last_migration(self):
        return max(self.project.folder.glob("shop/migrations/0*.py"))

    def old(self):
        return Shop(self.project.copy())

    def run(self, code, days=0):
        """The lines that the code prints, with the machines' clock `days` from now."""
        script = SCRIPT.format(days=days, code=indent(dedent(code), "    "))
        lines = self.project.python(script).splitlines()
        return [line for line in lines if not line.startswith("Parked the ")]

    def value(self, expression):
        return json.loads(self.run(f"print(json.dumps({expression}, default=str))")[-1])

    def states(self):
        return self.value("[order.state for order in Order.objects.order_by('pk')]")

    def jobs(self):
        return self.value("sorted(Job.objects.exclude(lane='').values_list('name', flat=True))")

    def stored(self):
        return self.run("""
            from django.db import connection
            with connection.cursor() as cursor:
                for table in ("shop_order", "django_statekit_job", "django_migrations"):
                    cursor.execute(f"SELECT * FROM {table} ORDER BY id")
                    print(cursor.fetchall())
        """)
