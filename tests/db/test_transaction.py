"""A transaction's opening and closing statements travel with others. Nothing else may change."""

import signal
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from django.db import DatabaseError, IntegrityError, connection, connections, transaction

from django_statekit import EventRefused, Invoke, Machine, State, To
from django_statekit.db import multi_statement
from django_statekit.db.parameters import UNCHANGED
from django_statekit.models import Entry, Job
from tests.app.models import Thing
from tests.models.models import TextKey

from .models import Checked

pytestmark = pytest.mark.django_db(transaction=True)

nested = pytest.mark.parametrize("outer", [nullcontext, transaction.atomic])


@pytest.fixture
def row_that(mount):
    def make(*actions, model=Thing, **other_events):
        on = {"go": To("b", do=actions)} | {e: To("b", do=do) for e, do in other_events.items()}
        mount(Machine("m", initial="a", states={"a": State(on=on), "b": State()}), model)
        return model.objects.create()

    return make


def stored(row):
    return type(row).objects.get(pk=row.pk).state


def elsewhere(work):
    """What `work` returns or raises on another connection."""
    outcome = []

    def run():
        try:
            outcome.append(work())
        except DatabaseError as error:
            outcome.append(error)
        finally:
            connections.close_all()

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome[0]


def assert_back_in_autocommit():
    assert not connection.in_atomic_block
    assert (connection.atomic_blocks, connection.savepoint_ids) == ([], [])
    Thing.objects.update(note="seen")
    assert elsewhere(Thing.objects.exclude(note="seen").count) == 0
    with suppress(ZeroDivisionError), transaction.atomic():
        Thing.objects.update(note="undone")
        raise ZeroDivisionError
    assert not Thing.objects.filter(note="undone").exists()


@contextmanager
def round_trips(tmp_path):
    """Counted at the driver, since Django's query log turns the saving off."""
    driver, trips = connection.connection, []

    def counted(send, *arguments):
        trips.append(arguments)
        return send(*arguments)

    if connection.vendor == "postgresql":
        with (trace := tmp_path / "trace").open("w") as file:
            driver.pgconn.trace(file.fileno())
            yield trips
            driver.pgconn.untrace()
        trips += [line for line in trace.read_text().splitlines() if "\tReadyForQuery" in line]
    elif connection.vendor == "mysql":
        with pytest.MonkeyPatch.context() as patch:
            for name in ("query", "commit", "rollback", "autocommit"):
                patch.setitem(vars(driver), name, partial(counted, getattr(driver, name)))
            yield trips
    else:
        driver.set_trace_callback(trips.append)
        yield trips
        driver.set_trace_callback(None)


def way():
    if connection.vendor == "sqlite":
        return "one by one"
    is_bound_by_server = connection.settings_dict["OPTIONS"].get("server_side_binding")
    if connection.execute_wrappers or is_bound_by_server:
        return "folded" if connection.vendor == "postgresql" else "one by one"
    return "joined"


@nested
@pytest.mark.parametrize(
    ("event", "key", "expected"),
    [
        ("plain", None, {"joined": 2, "folded": 4, "one by one": 6}),
        ("plain", "a key", {"joined": 3, "folded": 5, "one by one": 7}),
        ("arm", None, {"joined": 2, "folded": 4, "one by one": 7}),
        ("work", None, {"joined": 2, "folded": 4, "one by one": 7}),
    ],
)
def test_the_round_trips_of_a_send(mount, tmp_path, outer, event, key, expected):
    states = {
        "a": State(on={"plain": "b", "arm": "armed", "work": "working"}),
        "b": State(),
        "armed": State(after={timedelta(days=1): "b"}),
        "working": State(invoke=Invoke(print, on_done="b")),
    }
    mount(Machine("m", initial="a", states=states))
    with outer():
        row = Thing.objects.create()
        with round_trips(tmp_path) as trips:
            row.send(event, key=key)
    # Inside a transaction, MySQL has no autocommit to turn back on.
    spared = outer is transaction.atomic and (connection.vendor, way()) == ("mysql", "one by one")
    # MySQL cannot stop a write that it has been sent, so the commit goes alone.
    added = (connection.vendor, way()) == ("mysql", "joined")
    assert len(trips) == expected[way()] - spared + added, trips


def test_a_step_holds_its_lock_and_shows_nothing_until_it_commits(row_that):
    seen = []

    def look(step):
        Thing.objects.update(count=1)
        seen.append(elsewhere(lambda: Thing.objects.get().count))
        if connection.features.has_select_for_update_skip_locked:
            free = transaction.atomic(Thing.objects.select_for_update(skip_locked=True).first)
            assert elsewhere(free) is None

    row_that(look).send("go")
    assert seen == [0]
    assert elsewhere(Thing.objects.values_list("count", "state").get) == (1, "b")
    assert_back_in_autocommit()


@nested
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_step_that_raises_is_undone(row_that, outer, error):
    def fail(step):
        Thing.objects.update(count=1)
        transaction.on_commit(lambda: pytest.fail("This callback was rolled back."))
        raise error

    row = row_that(fail)
    with outer():
        with pytest.raises(error):
            row.send("go")
        assert Thing.objects.values_list("count", "state").get() == (0, "a")
    assert_back_in_autocommit()


@nested
def test_a_refusal_and_a_replay_end_their_transactions(row_that, outer):
    row = row_that()
    with outer():
        row.send("go", key="once")
        assert row.send("go", key="once").replayed
        with pytest.raises(EventRefused):
            row.send("go")
    assert_back_in_autocommit()


def test_a_failed_send_keeps_the_callbacks_of_the_one_before(row_that):
    ran = []
    first = row_that(lambda step: transaction.on_commit(lambda: ran.append(step.instance.pk)))
    with transaction.atomic():
        first.send("go")
        with pytest.raises(EventRefused):
            first.send("go")
    assert ran == [first.pk]


@nested
def test_a_failed_send_inside_an_action_undoes_only_itself(row_that, outer):
    def send_on(step):
        Thing.objects.filter(pk=step.instance.pk).update(count=1)
        with pytest.raises(ZeroDivisionError):
            other.send("fail")

    def fail(step):
        Thing.objects.update(count=2)
        raise ZeroDivisionError

    row, other = row_that(send_on, fail=fail), Thing.objects.create()
    with outer():
        row.send("go")
    assert list(Thing.objects.order_by("pk").values_list("count", "state")) == [(1, "b"), (0, "a")]


@nested
def test_a_key_that_the_driver_refuses_leaves_the_connection_usable(outer):
    row = TextKey.objects.create(pk="fine")
    row.pk = "lone \ud800"
    with outer():
        Thing.objects.create()
        with pytest.raises(UnicodeEncodeError):
            row.send("open")
        assert Thing.objects.count() == 1
    assert_back_in_autocommit()


@nested
def test_a_lock_that_times_out_leaves_the_connection_usable(row_that, outer):
    impatience = {
        "postgresql": "SET lock_timeout = 20",
        "mysql": "SET innodb_lock_wait_timeout = 1",
        "sqlite": "PRAGMA busy_timeout = 20",
    }

    def try_to_send():
        connection.cursor().execute(impatience[connection.vendor])
        with outer():
            with pytest.raises(DatabaseError, match=r"(?i)lock"):
                row.send("plain")
            return Thing.objects.count(), connection.in_atomic_block

    seen = []
    row = row_that(lambda step: seen.append(elsewhere(try_to_send)), plain=())
    row.send("go")
    assert seen == [(1, outer is transaction.atomic)]


def test_a_constraint_that_fails_at_the_commit_undoes_the_step(row_that):
    def orphan(step):
        step.instance.parent_id = 10**6
        transaction.on_commit(lambda: pytest.fail("Nothing was committed."))

    row = row_that(orphan)
    with pytest.raises(IntegrityError):
        row.send("go")
    assert (row.state, stored(row), Entry.objects.count()) == ("a", "a", 1)
    assert_back_in_autocommit()


@nested
def test_a_check_that_fails_after_another_write_is_an_integrity_error(mount, outer):
    def overdraw(step):
        step.instance.balance = -1

    # The invocation's job is changed first.
    a = State(invoke=Invoke(print), on={"go": To("b", do=overdraw)})
    mount(Machine("m", initial="a", states={"a": a, "b": State()}), Checked)
    row = Checked.objects.create()
    with outer():
        with pytest.raises(IntegrityError):
            row.send("go")
        assert (stored(row), Job.objects.get().status) == ("a", "pending")
    assert_back_in_autocommit()


@contextmanager
def time_limit(seconds):
    """As in Celery's prefork pool."""

    def interrupt(*arguments):
        raise SoftTimeLimitExceeded

    before = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


@nested
def test_a_send_that_is_interrupted_as_its_write_waits_never_commits(mount, outer):
    @transaction.atomic
    def hold_the_timer():
        Job.objects.update(attempts=1)
        is_held.set()
        time.sleep(1)

    a = State(on={"go": "b"}, after={timedelta(days=1): "b"})
    mount(Machine("m", initial="a", states={"a": a, "b": State()}))
    row, is_held = Thing.objects.create(), threading.Event()
    holder = threading.Thread(target=elsewhere, args=[hold_the_timer])
    holder.start()
    is_held.wait()
    with outer():
        with pytest.raises(SoftTimeLimitExceeded), time_limit(0.3):
            row.send("go")
        if connection.vendor == "mysql":
            assert stored(row) == "a"  # psycopg drops a connection that is interrupted.
    holder.join()
    locked = transaction.atomic(Thing.objects.select_for_update().get)
    assert (row.state, elsewhere(locked).state) == ("a", "a")
    assert_back_in_autocommit()


def test_a_library_that_patches_atomic_sees_each_block_begin_and_end(row_that, monkeypatch):
    """As django-cachalot and django-cacheops do."""
    row, depths = row_that(lambda step: depths.append(len(blocks))), []
    blocks, atomic = [], transaction.Atomic
    enter, leave = atomic.__enter__, atomic.__exit__
    Thing.objects.create()
    monkeypatch.setattr(atomic, "__enter__", lambda self: blocks.append(self) or enter(self))
    monkeypatch.setattr(atomic, "__exit__", lambda self, *e: leave(blocks.pop(), *e))
    row.send("go")
    with pytest.raises(EventRefused):
        row.send("go")
    assert Thing.objects.filter(state="a").send("go").applied == 1
    assert (depths, blocks) == ([1, 1], [])


def test_a_query_log_that_starts_in_a_step_stops_when_told(row_that):
    def log(step):
        connection.force_debug_cursor = step.instance == first

    first, second = row_that(log), Thing.objects.create()
    connection.close()
    first.send("go")
    connection.force_debug_cursor = False
    connection.queries_log.clear()
    second.send("go")
    assert connection.queries == []


def test_joining_can_be_turned_off(row_that, settings, tmp_path):
    settings.STATEKIT = {"JOIN_STATEMENTS": False}
    row = row_that()
    with round_trips(tmp_path) as trips:
        row.send("go")
    assert len(trips) == (4 if connection.vendor == "postgresql" else 6)


def test_an_action_can_iterate_over_rows_that_it_locks(row_that):
    seen = []
    row = row_that(lambda step: seen.extend(Thing.objects.select_for_update().iterator()))
    row.send("go")
    assert seen == [row]


def test_a_send_works_on_a_new_connection(row_that):
    first, second = row_that(), Thing.objects.create()
    first.send("go")
    connection.close()
    second.send("go")
    assert stored(second) == "b"


def test_with_autocommit_off_a_send_commits_nothing(row_that):
    row = row_that()
    transaction.set_autocommit(False)
    try:
        Thing.objects.update(count=1)
        row.send("go")
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)
    assert stored(row) == "a"


def test_the_projects_isolation_level_holds(row_that, monkeypatch):
    level, sql, expected = {
        "postgresql": (4, "SHOW transaction_isolation", "serializable"),
        "mysql": ("serializable", "SHOW VARIABLES LIKE 't%_isolation'", "SERIALIZABLE"),
        "sqlite": (None, "PRAGMA read_uncommitted", 0),
    }[connection.vendor]
    seen = []

    def ask(step):
        with connection.cursor() as cursor:
            cursor.execute(sql)
            seen.append(cursor.fetchone()[-1])

    row = row_that(ask)
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "isolation_level", level)
    elsewhere(lambda: row.send("go"))
    assert seen == [expected]


def test_whoever_watches_the_connection_sees_ordinary_statements(row_that, monkeypatch):
    first, second, seen = row_that(), Thing.objects.create(), []
    with connection.execute_wrapper(lambda run, sql, *rest: (seen.append(sql), run(sql, *rest))[1]):
        first.send("go")
    assert any(sql.startswith("SELECT") for sql in seen)
    assert not any(";" in sql for sql in seen)

    cursors, cursor = [], connection.cursor
    monkeypatch.setattr(connections["default"], "cursor", lambda: cursors.append(1) or cursor())
    second.send("go")
    assert len(cursors) >= 2


def test_another_backend_is_asked_for_every_cursor():
    """A multi-tenant one sets the schema as it makes each."""
    stock = connections["default"]
    backend = type("DatabaseWrapper", (type(stock),), {})
    other = backend(stock.settings_dict)
    other.connect()
    try:
        assert multi_statement.multi_statement(other) is None
    finally:
        other.close()


@pytest.mark.parametrize(("field", "kind"), UNCHANGED.items())
def test_fields_that_are_not_asked_would_change_nothing(field, kind):
    for value in {str: ["", " 'é\\%s "], int: [1, 2**31 - 1], float: [0.0, 1e-7]}[kind]:
        converted = field().get_db_prep_save(value, connection)
        assert converted == value
        assert isinstance(converted, kind)
