import pytest
from django.db import connection, transaction
from django.db.models import F
from django.db.models.signals import post_save, pre_save

from django_statekit import EventRefused, Machine, NeverSettles, State, To, Unstorable
from django_statekit.models import Entry
from django_statekit.signals import post_transition, pre_transition
from tests.app.models import Order, Thing

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("write_path")]


@pytest.fixture
def doing(mount):
    """A row whose event "go" runs the given actions."""

    def make(*actions, guard=None, **fields):
        states = {"a": State(on={"go": To("b", guard, actions)}), "b": State(on={"back": "a"})}
        return mount(Machine("m", initial="a", context={"n": 0}, states=states)).objects.create(
            **fields
        )

    return make


@pytest.fixture
def listen():
    connected = []

    def listen(signal, receiver, sender):
        connected.append((signal, receiver, sender))
        signal.connect(receiver, sender=sender)

    yield listen
    for signal, receiver, sender in connected:
        signal.disconnect(receiver, sender=sender)


def test_guards_see_the_stored_row_not_the_callers(doing):
    row = doing(guard=lambda step: step.instance.count == 0)
    Thing.objects.update(count=1)
    with pytest.raises(EventRefused, match="guard"):
        row.send("go")


def test_an_actions_changes_are_saved_and_the_callers_edits_are_left_alone(doing):
    def act(step):
        step.instance.count = F("count") + 5
        step.instance.extra["flags"][0] = True

    row = doing(act, extra={"flags": [1]})
    Thing.objects.update(count=10)
    row.note = "unsaved"
    row.send("go")
    stored = Thing.objects.get()
    assert (stored.count, stored.note) == (15, "")
    assert stored.extra["flags"][0] is True
    assert (row.state, row.count, row.extra, row.note) == ("b", 15, {"flags": [True]}, "unsaved")


def test_a_related_object_saved_after_being_assigned_is_kept(doing):
    def adopt(step):
        step.instance.parent = parent = Thing(note="parent")
        parent.save()

    row = doing(adopt)
    row.send("go")
    assert Thing.objects.get(pk=row.pk).parent.note == row.parent.note == "parent"


@pytest.mark.parametrize("database_error", [False, True])
def test_a_step_that_raises_changes_nothing_and_spares_the_outer_transaction(doing, database_error):
    raised = []

    def act(step):
        step.instance.extra["x"] = step.context["n"] = 1
        Thing.objects.create()
        try:
            connection.cursor().execute("SELECT * FROM nowhere") if database_error else 1 / 0
        except Exception as error:
            raised.append(error)
            raise

    row = doing(act)
    with transaction.atomic():
        with pytest.raises(Exception, match=r"nowhere|zero") as caught:
            row.send("go")
        assert caught.value is raised[0]
        assert list(Thing.objects.values_list("state", "extra")) == [("a", {})]
    assert (row.state, row.extra, row.state_machine.snapshot.context) == ("a", {}, {"n": 0})


def test_a_context_that_cannot_be_stored_undoes_the_step(doing):
    row = doing(lambda step: step.context.update(n=object()))
    with pytest.raises(Unstorable, match="type object"):
        row.send("go")
    assert Entry.objects.count() == 1


def test_a_stale_save_keeps_its_edit_and_the_state():
    order = Order.objects.create()
    stale = Order.objects.get()
    order.send("checkout")
    stale.note = "gift"
    stale.save()
    stored = Order.objects.get()
    assert (stored.note, stored.state) == ("gift", "awaiting_payment")
    assert stored.state_data == order.state_data


def test_assigning_a_state_is_an_error_that_points_to_send_and_force():
    order = Order.objects.create()
    order.state = "completed"
    with pytest.raises(ValueError, match=r"state_machine\.send.*state_machine\.force"):
        order.save()
    assert Order.objects.get().state == "cart"
    order.refresh_from_db()
    Order.objects.get().send("checkout")
    order.save()


def test_an_action_cannot_assign_the_state(doing):
    row = doing(lambda step: setattr(step.instance, "state", "elsewhere"))
    with pytest.raises(ValueError, match="only events move"):
        row.send("go")


def test_auto_now_moves():
    order = Order.objects.create()
    before = order.updated_at
    order.send("checkout")
    assert Order.objects.get().updated_at == order.updated_at > before


def test_save_signals_fire_once_around_the_write(listen):
    order, seen = Order.objects.create(), []

    def note(signal, instance, update_fields, **kwargs):
        seen.append((instance.state, Order.objects.get().state, set(update_fields)))

    listen(pre_save, note, Order)
    listen(post_save, note, Order)
    order.send("checkout")
    fields = {"state", "state_data", "updated_at"}
    assert seen == [
        ("awaiting_payment", "cart", fields),
        ("awaiting_payment", "awaiting_payment", fields),
    ]


def test_an_overridden_save_is_honoured(doing, monkeypatch):
    row = doing()

    def save(self, *, update_fields, **kwargs):
        self.note = f"in {self.state}"
        super(Thing, self).save(update_fields=[*update_fields, "note"], **kwargs)

    monkeypatch.setattr(Thing, "save", save, raising=False)
    row.send("go")
    assert Thing.objects.get().note == row.note == "in b"


def test_a_save_that_writes_nothing_cannot_part_state_from_history(doing, monkeypatch):
    row = doing()
    monkeypatch.setattr(Thing, "save", lambda self, **kwargs: None, raising=False)
    row.send("go")
    assert Thing.objects.get().state == "b"


def test_transition_signals_come_before_and_after_the_commit(
    listen, django_capture_on_commit_callbacks
):
    seen = []

    def note(signal, event, source, target, **kwargs):
        seen.append((signal, event, source, target))

    listen(pre_transition, note, Order)
    listen(post_transition, note, Order)
    with django_capture_on_commit_callbacks(execute=True), transaction.atomic():
        Order.objects.create().send("checkout")
        assert seen == [(pre_transition, "checkout", "cart", "awaiting_payment")]
    assert seen[1:] == [(post_transition, "checkout", "cart", "awaiting_payment")]


def test_a_send_to_the_same_row_from_a_step_is_queued(doing):
    returned = []
    row = doing(lambda step: returned.append(Thing.objects.get().send("back")))
    assert row.send("go").target == "b"
    assert (returned, row.state) == ([None], "a")
    assert [entry.event for entry in row.state_machine.history()][1:] == ["go", "back"]


def test_a_refused_queued_send_undoes_the_step_that_sent_it(doing):
    row = doing(lambda step: step.instance.send("go"))
    with pytest.raises(EventRefused, match='cannot "go" in state "b"'):
        row.send("go")
    assert (Thing.objects.get().state, Entry.objects.count()) == ("a", 1)


def test_queued_sends_stop_at_the_step_limit(doing, monkeypatch):
    monkeypatch.setattr("django_statekit.charts.limits.STEPS_PER_EVENT", 20)
    row = doing(lambda step: step.instance.send("back"), lambda step: step.instance.send("go"))
    with pytest.raises(NeverSettles, match="keep sending it events"):
        row.send("go")


def test_creation_runs_entry_actions_after_the_insert_and_in_its_transaction(mount):
    def greet(step):
        step.instance.note = f"row {step.instance.pk}"
        step.instance.count = 1 // step.instance.count

    mount(Machine("m", initial="a", states={"a": State(entry=greet, always="b"), "b": State()}))
    row = Thing.objects.create(count=1)
    assert Thing.objects.values_list("state", "note").get() == ("b", f"row {row.pk}")
    assert (row.state, row.state_machine.version) == ("b", 1)
    broken = Thing(count=0)
    with pytest.raises(ZeroDivisionError):
        broken.save()
    assert (Thing.objects.count(), broken.pk) == (1, None)


def test_a_send_from_post_save_finds_the_new_row_started(mount, listen):
    entered = []
    states = {"a": State(entry=entered.append, on={"go": "b"}), "b": State()}
    mount(Machine("m", initial="a", states=states))

    def send_at_once(instance, created, **kwargs):
        if created:
            instance.send("go")

    listen(post_save, send_at_once, Thing)
    assert (Thing.objects.create().state, len(entered), Entry.objects.count()) == ("b", 1, 2)
