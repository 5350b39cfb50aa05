import pytest

from django_statekit import Invoke, Machine, State, To
from tests.app.models import Thing
from tests.processes.rows import arm, start, state_of

pytestmark = pytest.mark.django_db(
    transaction=True,
    databases=["default", "other"],
    available_apps=["django_statekit", "tests.app", "tests.processes"],
)


@pytest.fixture(autouse=True)
def eager(app, published):
    app.conf.task_always_eager = True
    yield
    assert not published


def test_a_call_runs_inside_send():
    assert state_of(start("succeed")) == "done"


def test_a_timer_is_not_run_early():
    assert state_of(arm(30)) == "waiting"


def test_a_long_chain_of_calls_does_not_recurse(mount):
    def count(step):
        step.instance.count += 1

    again = To("busy", guard=lambda step: step.instance.count < 150, do=count)
    busy = State(invoke=Invoke(lambda call: None, name="work", on_done=[again, "done"]))
    mount(Machine("thing", initial="busy", states={"busy": busy, "done": State()}))

    assert state_of(Thing.objects.create()) == "done"


def test_work_that_a_message_starts_on_another_database_runs_too(mount):
    tell = To(do=lambda step: step.send_to(far, "work"))
    states = {
        "idle": State(on={"tell": tell, "work": "busy"}),
        "busy": State(invoke=Invoke(lambda call: None, name="work", on_done="done")),
        "done": State(),
    }
    mount(Machine("thing", initial="idle", states=states))
    far = Thing.objects.using("other").create()

    Thing.objects.create().send("tell")

    assert state_of(far) == "done"
