"""Real makemigrations and migrate, in a project of their own."""

import re

import pytest

from .project import block

ORDER = """
machine = Machine("order", initial="{state}", states={{
    "{state}": State(on={{"pay": "paid"}}, after={{timedelta(days=1): "paid"}}), "paid": Final(),
}})
class {model}(StateMachineMixin, models.Model):
    {field} = StateField(machine)
"""
JOBS = """
from django_statekit.models import Job
print(*Job.objects.values_list("machine", "name"))"""
CHECK = "check", "--database", "default", "--fail-level", "WARNING"


def order(model="Order", field="state", state="review"):
    return ORDER.format(model=model, field=field, state=state)


def test_the_check_counts_rows_that_no_migration_will_move(project):
    project.models(order())
    project.manage("makemigrations")
    project.manage(*CHECK)
    project.manage("migrate")
    project.python("Order.objects.bulk_create(Order() for _ in range(412))")

    project.models(order(state="approval"))
    said = project.manage(*CHECK, status=1)
    assert "(statekit.E009) 412 orders are in state 'review', which no longer exists" in said
    assert "RenameState('order', 'review'" in said
    project.migration("0002_rename", 'RenameState("order", "review", "approval")')
    project.manage("makemigrations", "--check")
    project.manage(*CHECK)
    project.manage("migrate")
    assert project.manage("statekit", "doctor") == "No problems found.\n"


def test_a_rename_that_was_written_by_hand_for_the_first_release(project):
    project.models(order())
    project.manage("makemigrations")
    project.manage("migrate")
    project.python("Order.objects.create()")
    project.models(order(field="status"))
    project.migration("0002_status", 'migrations.RenameField("order", "state", "status")')
    assert "Rename field state_data" in project.manage("makemigrations", "--noinput")
    project.migration("0004_status", 'RenameMachine("shop.Order.state", "shop.Order.status")')
    project.manage(*CHECK)
    project.manage("migrate")
    assert project.python(JOBS) == "('shop.order.status', 'review|after 1d')"

    project.manage("migrate", "shop", "0001")
    project.models(order())
    said = project.python(f"{JOBS}\nprint(Order.objects.get().send('pay').version)")
    assert said == "('shop.order.state', 'review|after 1d')\n2"


def test_adding_a_machine_to_a_table_with_rows(project):
    project.models("class Order(models.Model): pass")
    project.manage("makemigrations")
    project.manage("migrate", "shop")
    project.python("Order.objects.create()")
    project.models(order())
    project.manage("makemigrations")
    project.migration("0003_early", 'RenameState("order", "old", "review")')
    project.manage("migrate", "shop")  # The library's tables do not exist yet.
    project.manage("migrate")
    assert project.python(JOBS) == "('shop.order.state', 'review|after 1d')"


# PostgreSQL gives a row a new ctid when it is updated, and a table a new file when it is rewritten.
ROWS = """
from django.db import connection
place = ", ctid, pg_relation_filenode(tableoid)" if connection.vendor == "postgresql" else ""
with connection.cursor() as cursor:
    cursor.execute(f"SELECT id, state {{place}} FROM {table} ORDER BY id")
    print(cursor.fetchall())
"""


def adopt(project, name, table, seed):
    project.write("shop/models.py", block("adopting.md", f"{name}, before"))
    project.manage("makemigrations")
    project.manage("migrate")
    before = project.python(seed + ROWS.format(table=table))
    project.write("shop/models.py", block("adopting.md", f"{name}, after"))
    assert project.manage("makemigrations").count("shop/migrations/") == 1
    project.manage("migrate")
    assert project.python(ROWS.format(table=table)) == before


def test_adopting_a_plain_table(project):
    adopt(project, "A plain table", "task", "Task.objects.create(id='t1', state='Running')")
    said = project.python("""
        task = Task.objects.get(state_data__isnull=True)
        task.send("Stop")
        print(*(entry.event for entry in task.state_machine.history()), task.state)
    """)
    assert said == "statekit.adopt Stop Stopped"


FSM_STORY = """
from itertools import product
from types import SimpleNamespace
states, events = ["draft", "published", "spam", "archived"], "publish scan withdraw archive".split()
for state, body, name, event in product(states, ["", "http " * 3], ["ann", "bob"], events):
    post = Post.objects.create(state=state, body=body, author="ann")
    user = SimpleNamespace(username=name, has_perm=lambda *args: name == "bob")
    if allowed := {allowed}:
        {send}
    post.refresh_from_db()
    print(state, event, allowed, post.state, post.links, bool(post.published_at))
"""


def test_the_django_fsm_port_behaves_as_the_original(project):
    pytest.importorskip("django_fsm")
    project.write("shop/models.py", block("adopting.md", "django-fsm, before"))
    project.manage("makemigrations")
    project.manage("migrate")
    original = project.python(
        FSM_STORY.format(
            allowed="event in [t.name for t in post.get_available_user_state_transitions(user)]",
            send="getattr(post, event)(); post.save()",
        )
    )
    assert "published scan True spam 3" in original
    rows = project.python(ROWS.format(table="shop_post"))
    project.write("shop/models.py", block("adopting.md", "django-fsm, after"))
    assert project.manage("makemigrations").count("shop/migrations/") == 1
    project.manage("migrate")
    assert project.python(ROWS.format(table="shop_post")) == rows
    ported = FSM_STORY.format(
        allowed="post.can(event, actor=user)", send="post.send(event, actor=user)"
    )
    old_row = """
print(Post.objects.filter(state="spam").first().send("archive", actor=user).target)
print(post_machine.events["archive"].label, post_machine.events["archive"].meta)
"""
    assert project.python(ported + old_row) == original + "\narchived\nPut away {'icon': 'box'}"


def test_converting_integers_and_keys_in_place(project):
    pytest.importorskip("django_fsm")
    project.write("shop/models.py", block("adopting.md", "Integers and keys, before"))
    project.manage("makemigrations")
    project.manage("migrate")
    project.python("""
        for state, stage in [(10, "new"), (20, "triaged")]:
            Ticket.objects.create(state=state, stage=Stage.objects.create(id=stage).id)
    """)
    project.write("shop/models.py", block("adopting.md", "Integers and keys, after"))
    project.manage("makemigrations")
    renames = re.findall(r"RenameState\(.*\)", block("adopting.md", "Naming the numbers"))
    project.migration("0003_names", *renames)
    project.manage("migrate")
    said = project.python("""
        first, second = Ticket.objects.order_by("pk")
        print(first.state, first.stage, second.state, second.stage)
        print(first.send("close").target, first.stage_machine.send("triage").target)
    """)
    assert said.split() == ["open", "new", "closed", "triaged", "closed", "triaged"]
