from datetime import timedelta

import pytest
from django.contrib import admin

from django_statekit.admin import JobAdmin
from django_statekit.models import Job

from .models import Order
from .pages import JOBS, act, said, state, text, url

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
    data = {"action": "retry", "_selected_action": failed_job.pk, "_confirmed": 1}
    staff(*permissions).post(JOBS, data)
    assert Job.objects.get().status == "failed"


def test_errors_and_payloads_are_only_for_those_who_may_view_the_row(staff, failed_job):
    Job.objects.update(data=failed_job.data | {"payload": ["card 4242", {"$secret": "cvc 123"}]})
    outsider, insider = staff("view_job"), staff("view_job", "view_order", name="kim")
    for address in (JOBS, url(failed_job)):
        assert ERROR in text(insider.get(address))
        assert "Hidden" in text(hidden := outsider.get(address))
        assert ERROR not in hidden.text
        assert "card 4242" not in hidden.text
    assert '["card 4242", "**********"]' in text(insider.get(url(failed_job)))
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
    assert "Timer: after 30m" in text(admin_client.get(url(job)))
    act(admin_client, f"{JOBS}?show=all&database=other", "discard", [job])
    assert not Job.objects.using("other").exists()
    for missing in (job.pk, "x"):
        assert admin_client.get(f"{JOBS}{missing}/change/").status_code == 302
