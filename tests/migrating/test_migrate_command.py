"""Chart operations among Django's other commands and options."""

import pytest

from .test_chart_edits import CONTEXTS, DUNNING, billing, waiting

DOUBLE = """ChangeContext(
                "order",
                lambda c: {"failures": c["failures"] * 2},
                lambda c: {"failures": c["failures"] // 2},
            )"""
ONE_FAILURE = "Order.objects.create().send('fail')"
LOADED = "[order.state_machine.snapshot.context.failures for order in Order.objects.order_by('pk')]"
TIMED = waiting('{DAY: "closed"}')
ROW_QUERIES = """
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
with CaptureQueriesContext(connection) as queries:
    call_command("migrate", verbosity=0, skip_checks=False)
for query in queries:
    sql = query["sql"].replace("`", '"')
    if 'FROM "shop_order"' in sql and "LIMIT 1" not in sql:
        print(sql)
"""


def named(state):
    return waiting("{}", **{state: 'State(after={DAY: "closed"})'})


def test_migrate_reads_only_the_rows_that_it_has_to(shop):
    shop.deploy(named("review"))
    shop.run("Order.objects.create(); Order.objects.create(state='review')")
    assert shop.run(ROW_QUERIES) == []
    shop.edit(named("approval"))
    shop.manage("makemigrations", answers="y\n")
    reads = [sql for sql in shop.run(ROW_QUERIES) if "GROUP BY" not in sql]
    assert reads
    for sql in reads:
        assert any(
            part in sql for part in ("IN ('review')", "IN ('approval')", '"id" IN (2)', "UNNEST")
        )


def test_an_interrupted_migration_goes_on_where_it_stopped(shop):
    shop.deploy(DUNNING, billing())
    shop.run(
        "Order.objects.bulk_create(Order() for _ in range(600)); Order.objects.all().send('fail')"
    )
    shop.project.write(
        "shop/migrations/0002_double.py",
        """
        import os
        from itertools import count
        from django.db import migrations
        from django_statekit.operations import ChangeContext

        calls = count()

        def double(context):
            # After the trial of all 600 rows, and the first batch of 500.
            if next(calls) == 1150:
                os._exit(9)
            context["failures"] *= 2

        class Migration(migrations.Migration):
            dependencies = [("shop", "0001_initial")]
            operations = [ChangeContext("order", double)]
        """,
    )
    shop.manage("migrate", status=9)
    assert shop.value(CONTEXTS) == [{"failures": 2}] * 500 + [{"failures": 1}] * 100
    shop.manage("migrate")
    assert shop.value(CONTEXTS) == [{"failures": 2}] * 600


def test_progress_is_shown_on_lines_of_its_own(shop):
    shop.deploy(named("review"))
    shop.run("Order.objects.create(state='review')")
    shop.edit(named("approval"))
    shop.manage("makemigrations", answers="y\n")
    said = shop.run("""
        from django.core.management import call_command
        from django_statekit.migrating import receivers
        receivers._PROGRESS_SECONDS = 0
        call_command("migrate")
    """)
    assert said[-2:] == [
        "    shop.order.state: converting rows, 1 so far",
        "    shop.order.state: converting timers, 1 so far OK",
    ]


def test_a_faked_conversion_is_never_applied(shop):
    shop.deploy(DUNNING, billing())
    shop.run(ONE_FAILURE)
    shop.project.migration("0002_double", DOUBLE)
    shop.manage("migrate", "--fake")
    shop.manage("migrate")
    assert shop.value(LOADED) == [1]
    shop.manage("migrate", "shop", "0001", "--fake")
    shop.manage("migrate")
    assert shop.value(LOADED) == [2]


def test_squashing_and_sqlmigrate(shop):
    shop.deploy(named("review"))
    shop.run("Order.objects.create(state='review')")
    old = shop.old()
    shop.deploy(named("approval"), answers="y\n")
    said = shop.manage("sqlmigrate", "shop", "0002")
    assert 'Rename state "review" to "approval" on order' in said
    shop.deploy(waiting("{}", approval='State(after={DAY: "closed"})', review="State()"))
    shop.manage("squashmigrations", "shop", "0003", "--noinput")
    shop.manage("migrate")
    for path in shop.project.folder.glob("shop/migrations/0*.py"):
        if "squashed" not in path.name:
            path.unlink()
    shop.manage("makemigrations", "--check")
    old.run("Order.objects.create(state='review')")
    shop.run("Order.objects.create(state='review')")
    shop.manage("statekit", "run")
    assert shop.states() == ["approval", "approval", "review"]
    shop.manage("migrate", "shop", "zero")
    shop.manage("migrate")


def test_migrations_can_be_started_afresh(shop):
    shop.deploy(DUNNING, billing())
    shop.run(ONE_FAILURE)
    old = shop.old()
    shop.project.migration("0002_double", DOUBLE)
    shop.manage("migrate")
    old.manage("migrate")
    assert shop.value(LOADED) == [2]
    shop.manage("migrate")
    old.manage("migrate", "shop", "--prune")
    old.manage("migrate")
    assert old.value(LOADED) == [2]


def test_a_router_keeps_it_off_a_database(shop):
    shop.deploy(named("review"))
    shop.run("Order.objects.create(state='review')")
    settings = shop.project.folder / "project_settings.py"
    router = """
class Router:
    def allow_migrate(self, db, app_label, **hints):
        return app_label != "shop"
DATABASE_ROUTERS = [Router()]
SILENCED_SYSTEM_CHECKS += ["statekit.E010"]
"""
    settings.write_text(settings.read_text() + router)
    shop.deploy(named("approval"), answers="y\n")
    assert (shop.states(), shop.jobs()) == (["review"], ["review|after 1d"])


def test_going_back_stops_for_rows_in_a_state_that_was_added(shop):
    shop.deploy(TIMED)
    shop.deploy(named("review"))
    shop.run("Order.objects.create(state='review')")
    assert "1 order is in state 'review'" in shop.manage("migrate", "shop", "0001", status=1)


@pytest.mark.parametrize(("state", "status"), [("open", 0), ("nowhere", 1)])
def test_a_data_migration_may_move_the_rows(shop, state, status):
    shop.deploy(named("review"))
    shop.run("Order.objects.create(state='review')")
    move = f'lambda apps, editor: apps.get_model("shop.Order").objects.update(state="{state}")'
    shop.project.migration("0002_move", f"migrations.RunPython({move})")
    shop.edit(TIMED)
    shop.manage("makemigrations", "--noinput")
    said = shop.manage("migrate", status=status)
    assert "in state 'nowhere'" in said if status else shop.jobs() == ["open|after 1d"]


@pytest.mark.parametrize("name", [{"field": "status"}, {"model": "Purchase"}])
def test_a_renamed_field_or_model_takes_its_history_and_jobs(shop, name):
    shop.deploy(TIMED)
    shop.run("Order.objects.create()")
    said = shop.refused(TIMED, **name)
    assert "1 order has a state that would be deleted" in said
    shop.undo_last_makemigrations()
    assert shop.deploy(TIMED, **name, answers="y\n").count("[y/N]") == 1
    shop.manage("makemigrations", "--check")
    labels = "sorted({each.machine for table in (Job, Entry) for each in table.objects.all()})"
    new = "shop.order.status" if "field" in name else "shop.purchase.state"
    assert shop.value(labels) == [new]
    shop.manage("migrate", "shop", "0001")
    assert shop.value(labels) == ["shop.order.state"]


def test_a_field_and_its_state_can_be_renamed_together(shop):
    shop.deploy(named("review"))
    shop.run("Order.objects.create(state='review')")
    old = "Order.objects.update(status_data=before); Order._base_manager.update(status='review')"
    before = shop.value("Order.objects.get().state_data")
    shop.deploy(named("approval"), field="status", answers="y\ny\n")
    assert shop.jobs() == ["approval|after 1d"]
    code = f"before = {before}\n{old}\nprint(Order.objects.get().status_machine.snapshot.value)"
    assert shop.run(code) == ["approval"]


def test_a_machine_with_jobs_is_removed_only_when_told_to(shop):
    shop.deploy(TIMED)
    shop.run("Order.objects.create()")
    shop.project.models("class Order(models.Model): pass")
    shop.manage("makemigrations")
    assert "RemoveMachine('shop.order.state')" in shop.manage("migrate", status=1)
    shop.project.migration("0003_gone", 'RemoveMachine("shop.Order.state")')
    shop.manage("migrate")
    assert shop.jobs() == []


def test_a_project_of_the_first_release_upgrades_with_one_makemigrations(shop):
    chart = waiting('{7 * DAY: To(do=says("remind")), 9 * DAY: "closed"}')
    shop.deploy(chart)
    text = shop.last_migration().read_text()
    start = text.index("        django_statekit.operations.AlterChart(")
    shop.last_migration().write_text(text[:start] + "    ]\n")
    shop.run(
        """
        from django_statekit.tables import FittedChart
        FittedChart.objects.all().delete()
        order = Order.objects.create()
        clock.advance(8 * DAY)
        data = Order.objects.get().state_data
        del data["roles"], data["stamp"]
        Order._base_manager.update(state_data=data)
        """,
        days=-8,
    )
    timers = shop.value("Order.objects.get().state_data['timers']")
    shop.manage("makemigrations", "--check", status=1)
    assert shop.deploy(chart).count("shop/migrations/") == 1
    assert shop.value("Order.objects.get().state_data['timers']") == timers
    assert shop.run("clock.advance(2 * DAY)") == []
    assert shop.states() == ["closed"]


@pytest.mark.parametrize(
    "apps",
    [
        '["pgtrigger", "django_linear_migrations", *INSTALLED_APPS]',
        '[*INSTALLED_APPS, "django_linear_migrations", "pgtrigger"]',
    ],
)
def test_beside_apps_that_change_makemigrations(shop, apps):
    pytest.importorskip("django_linear_migrations")
    pytest.importorskip("pgtrigger")
    settings = shop.project.folder / "project_settings.py"
    settings.write_text(
        f"{settings.read_text()}INSTALLED_APPS = {apps}\nFIRST_PARTY_APPS = ['shop']\n"
    )
    guarded = """
        import pgtrigger
        class Ledger(models.Model):
            class Meta:
                triggers = [pgtrigger.Protect(name="keep", operation=pgtrigger.Delete)]
    """
    shop.edit(named("review"))
    shop.manage("makemigrations", "--skip-checks")
    shop.manage("migrate")
    shop.run("Order.objects.create(state='review')")
    said = shop.deploy(named("approval"), after=guarded, answers="y\n")
    assert "Create trigger keep" in said
    latest = (shop.project.folder / "shop/migrations/max_migration.txt").read_text()
    assert (latest.strip(), shop.states()) == (shop.last_migration().stem, ["approval"])
    shop.manage("makemigrations", "--check")
