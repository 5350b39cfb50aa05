import re
from datetime import timedelta

import pytest
from django.contrib import admin

from django_statekit import Invoke, Machine, State, To
from django_statekit.admin import JobAdmin
from django_statekit.models import Entry, Job, JobRefused, discard_job, retry_job
from django_statekit.retry import Permanent
from django_statekit.tables import Heartbeat

from .models import Order
from .pages import JOBS, act, ask, inputs, link, make, said, state, text, url

pytestmark = pytest.mark.django_db

ERROR = "The gateway answered 503."


def listed(client, **query):
    return {job.kind for job in client.get(JOBS, query).context["cl"].result_list}


def test_it_is_on_the_default_site():
    assert isinstance(admin.site.get_model_admin(Job), JobAdmin)


def test_it_opens_on_failed_and_overdue_work(admin_client, failed_job, clock):
    Order.objects.create(state="awaiting_payment")
    assert listed(admin_client) == {"invocation"}
    assert listed(admin_client, show="unfinished") == {"invocation", "timer"}
    Job.objects.filter(kind="timer").update(due_at=clock.now() - timedelta(minutes=5))
    assert listed(admin_client) == {"invocation", "timer"}
    assert listed(admin_client, show="overdue") == {"timer"}
    assert listed(admin_client, show="failed") == {"invocation"}
    assert listed(admin_client, machine="admin_site.voucher.state") == set()
    assert listed(admin_client, q=failed_job.object_id) == {"invocation"}


def test_a_parked_job_needs_attention(admin_client, clock):
    Order.objects.create(state="awaiting_payment")
    Order.objects.update(state="gone")
    clock.advance(timedelta(minutes=30))
    assert listed(admin_client) == listed(admin_client, show="parked") == {"timer"}


def test_retry_runs_it_again_and_is_recorded(staff, failed_job, clock):
    Order.objects.update(note="")
    client = staff("change_job", "view_order")
    page = act(client, JOBS, "retry", [failed_job], {"reason": "gateway is back"})
    assert said(page) == "1 job will be retried."
    clock.advance(1)
    order = Order.objects.get()
    assert state(order) == "fulfilment.packing"
    assert "Retried: Charge card gateway is back" in text(client.get(url(order)))


def test_discard_drops_it_and_is_recorded(admin_client, failed_job):
    act(admin_client, JOBS, "discard", [failed_job], {"reason": "paid by hand"}, everything=True)
    handle = Order.objects.get().state_machine
    entry = handle.history().last()
    assert (entry.event, entry.actor_label) == ("statekit.discard", "admin")
    assert not handle.jobs()
    again = act(admin_client, f"{JOBS}?show=all", "discard", [failed_job])
    assert "has already finished" in said(again)


@pytest.mark.parametrize("permissions", [("view_job", "view_order"), ("change_job",)])
def test_acting_needs_the_change_permission_and_sight_of_the_row(staff, failed_job, permissions):
    client = staff(*permissions)
    page = ask(client, JOBS, "retry", [failed_job])
    if "_confirmed" in inputs(page):
        page = client.post(JOBS, inputs(page), follow=True)
    assert re.search("no longer have permission|You may not view its row", said(page))
    assert Job.objects.get().status == "failed"


def test_errors_and_payloads_are_only_for_those_who_may_view_the_row(staff, failed_job):
    Job.objects.update(data=failed_job.data | {"payload": ["card 4242", {"$secret": "cvc 123"}]})
    outsider, insider = staff("view_job"), staff("view_job", "view_order", name="kim")
    for address in (JOBS, url(failed_job)):
        assert ERROR in text(insider.get(address))
        assert "Hidden" in text(hidden := outsider.get(address))
        assert ERROR not in hidden.text
        assert "card 4242" not in hidden.text
    assert "card 4242, **********" in text(insider.get(url(failed_job)))
    assert outsider.get(JOBS, {"last_error__contains": "503"}).status_code == 400

    Order.objects.update(customer="hidden")
    assert ERROR not in insider.get("/custom/django_statekit/job/").text

    Order.objects.all().delete()
    Order.objects.create(pk=failed_job.object_id)
    assert ERROR not in insider.get(JOBS).text


def test_a_job_whose_machine_is_gone_can_be_discarded(admin_client, failed_job):
    Job.objects.update(machine="old.thing.state")
    assert "old.thing.state" in text(admin_client.get(url(failed_job)))
    assert said(act(admin_client, JOBS, "discard", [failed_job])) == "1 job was discarded."


def test_jobs_cannot_be_edited_or_deleted(admin_client, failed_job):
    assert admin_client.post(url(failed_job), {}).status_code == 403
    assert admin_client.post(f"{JOBS}{failed_job.pk}/delete/", {"post": "yes"}).status_code == 403


@pytest.mark.parametrize("rows", [1, 20])
def test_the_query_count_is_fixed(admin_client, django_assert_num_queries, rows):
    Order.objects.bulk_create([Order(state="awaiting_payment") for _ in range(rows)])
    with django_assert_num_queries(5):
        admin_client.get(JOBS, {"show": "all"})


@pytest.mark.django_db(databases=["default", "other"])
def test_jobs_on_another_database(admin_client):
    Order.objects.using("other").create(state="awaiting_payment")
    job = Job.objects.using("other").get()
    assert listed(admin_client, show="all") == set()
    assert "Timer: Moves to “Expired”" in text(admin_client.get(url(job)))
    act(admin_client, f"{JOBS}?show=all&database=other", "discard", [job])
    assert not Job.objects.using("other").exists()
    assert "Status: Discarded" in text(admin_client.get(url(job)))


@pytest.mark.django_db(databases=["default", "other"])
def test_a_job_that_is_no_longer_kept_says_so(admin_client, clock):
    [order] = make("awaiting_payment")
    timer = Job.objects.get()
    order.send("cancel")
    assert "has ended and is no longer kept" in said(admin_client.get(url(timer), follow=True))
    assert said(admin_client.get(f"{JOBS}x/change/", follow=True)) == "There is no such job."


def test_a_double_click_retries_once(admin_client, failed_job):
    data = inputs(ask(admin_client, JOBS, "retry", [failed_job]))
    admin_client.post(JOBS, data)
    assert said(admin_client.post(JOBS, data, follow=True)) == "1 job will be retried."
    assert Entry.objects.filter(event="statekit.retry").count() == 1


def test_a_job_that_someone_else_dealt_with_is_listed(admin_client, failed_job):
    data = inputs(ask(admin_client, JOBS, "discard", [failed_job]))
    retry_job(failed_job)
    missed = text(admin_client.post(JOBS, data, follow=True), "statekit-missed")
    assert f"Charge card (Order {failed_job.object_id}) Retrying It has changed" in missed
    assert Job.objects.get().status == "pending"


@pytest.fixture
def trouble():
    """What the calls of the chart below raise."""
    return [Permanent("The card was declined.")]


@pytest.fixture
def shop(mount, trouble):
    def work(_):
        if trouble:
            raise trouble[0]

    def refund(call):
        work(call)

    mail = To(do=lambda step: step.emit("receipt"))
    states = {
        "cart": State(on={"pay": "charging", "mail": mail, "wait": "waiting"}),
        "charging": State(
            on={"cancel": "cart"},
            invoke=Invoke(work, compensate=refund, on_done="paid", on_error="cart"),
        ),
        "waiting": State(after={60: To("paid", do=work)}),
        "paid": State(),
    }
    machine = Machine("order", initial="cart", states=states)
    machine.on_output("receipt")(work)
    return mount(machine, Order)


@pytest.mark.parametrize("event", ["mail", "wait"])
def test_a_job_and_its_timeline_say_what_came_of_a_retry(admin_client, shop, trouble, clock, event):
    order = shop.objects.create()
    order.send(event)
    clock.advance(3600)
    job = Job.objects.get(status="failed")
    act(admin_client, JOBS, "retry", [job], {"reason": "first try"})
    assert "It has not finished yet." in text(admin_client.get(url(order)))
    clock.advance(3600)
    assert "It failed again." in text(admin_client.get(url(order)))
    trouble.clear()
    act(admin_client, JOBS, "retry", [job])
    clock.advance(1)
    timeline = text(admin_client.get(url(order)))
    assert re.search("Retried: .* It then succeeded.* Retried: .* That did not finish it", timeline)
    page = text(admin_client.get(url(job)))
    assert f"Row: {order} Status: Succeeded" in page
    assert re.search("By hand: Retried · admin · .* “first try” Retried · admin", page)
    assert "Retry…" not in page


def test_a_paid_a_declined_and_a_refunded_charge_read_differently(
    admin_client, shop, trouble, clock
):
    declined, paid, refunded = (shop.objects.create() for _ in range(3))
    declined.send("pay")
    clock.advance(0)
    trouble[:] = [ConnectionError("The gateway is busy.")]
    paid.send("pay")
    refunded.send("pay")
    clock.advance(0)
    trouble.clear()
    refunded.send("cancel")
    clock.advance(60)
    page = text(admin_client.get(JOBS, {"show": "all"}))
    closed = "Failed, closed 1 attempt. Its row has dealt with the failure. The card was declined."
    assert f"{declined} {closed}" in page
    assert f"{paid} Succeeded 2 attempts. -" in page
    assert f"Refund {refunded} Succeeded 1 attempt. It undoes “Work”, which was no longer" in page
    job = Job.objects.get(object_id=paid.pk)
    assert "Last error: From an earlier attempt" in text(admin_client.get(url(job)))


def test_a_charge_that_is_declined_after_a_lost_answer_still_says_so(
    admin_client, shop, trouble, clock
):
    trouble.insert(0, TimeoutError())
    shop.objects.create().send("pay")
    clock.advance(0)
    del trouble[0]
    clock.advance(60)
    trouble.clear()
    retry_job(Job.objects.get())
    clock.advance(0)
    undone = "“Work” failed. This undoes whatever it may have done. The card was declined."
    assert f"Succeeded 1 attempt. {undone}" in text(admin_client.get(JOBS, {"show": "all"}))


def test_an_overdue_job_blames_the_workers_and_outlasts_a_retry(admin_client, clock, lag):
    make("awaiting_payment")
    Heartbeat.objects.all().delete()
    lag(timedelta(minutes=40))
    job = Job.objects.get()
    assert "No worker is running." in text(admin_client.get(url(job)))
    page = text(act(admin_client, JOBS, "retry", [job]))
    assert "No worker is running." in page
    assert "Overdue No worker has taken it for 10 min." in page
    Heartbeat.objects.create(pk=1, at=job.due_at)
    assert "No worker is running: the last was seen on" in text(admin_client.get(JOBS))
    Heartbeat.objects.update(at=job.due_at + timedelta(minutes=10))
    assert "though a worker is running" in text(admin_client.get(JOBS))


def test_a_row_is_found_as_it_is_shown_and_show_all_shows_all(admin_client, failed_job):
    [order] = make("awaiting_payment")
    for words in (f"Order {order.pk}", f" order  #{order.pk} ", order.pk):
        assert listed(admin_client, q=words) == {"timer"}
    for words in (f"Voucher {order.pk}", "Order", f"Order {order.pk}0"):
        assert listed(admin_client, q=words) == set()
    for query, label in (({}, "Show all"), ({"q": "x"}, "Show all"), ({"show": "failed"}, "Clear")):
        page = admin_client.get(JOBS + link(admin_client.get(JOBS, query), label))
        assert len(page.context["cl"].result_list) == 2


@pytest.fixture
def failing_charge(shop, trouble, clock):
    trouble[:] = [TimeoutError("The answer was lost.")]
    order = shop.objects.create()
    order.send("pay")
    clock.advance(0)
    return order, order.state_machine.jobs().get(kind="invocation", attempts=1)


@pytest.mark.parametrize("everything", [False, True])
def test_discarding_a_call_spares_the_refund_that_it_has_become(
    admin_client, failing_charge, everything
):
    (order, job), listing = failing_charge, f"{JOBS}?show=all"
    confirmation = inputs(ask(admin_client, listing, "discard", [job], everything))
    order.send("cancel")
    page = admin_client.post(listing, confirmation, follow=True)
    assert Job.objects.values_list("kind", "status").get() == ("compensation", "pending")
    assert "1 refused: The job has become a compensation" in said(page)
    assert "1 job was discarded" in said(act(admin_client, listing, "discard", [job]))


def test_so_does_discarding_it_twice_from_code(failing_charge):
    _order, job = failing_charge
    discard_job(job)
    with pytest.raises(JobRefused, match="has become a compensation"):
        discard_job(job)
    assert Job.objects.values_list("kind", "status").get() == ("compensation", "pending")
