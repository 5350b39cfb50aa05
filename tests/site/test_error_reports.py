import logging
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

import pytest
import sentry_sdk
from django.http import HttpResponse
from django.urls import path
from django.utils.log import AdminEmailHandler
from sentry_sdk.integrations.logging import LoggingIntegration

from django_statekit import EventRefused, Executor, Invoke, Machine, State, To
from django_statekit.middleware import Logging, Recover
from django_statekit.retry import Constant, Retry

from .plugin import DSN, Collecting, envelopes, exporter

# Made at run time, since reports quote the source.
PAYLOAD, CONTEXT, TEXT = SECRETS = [uuid4().hex for _ in range(3)]
TWICE = Retry(attempts=2, backoff=Constant(1))


class GatewayDown(Exception):
    pass


def explode(given):
    card, held = given.payload, given.context["card"]
    try:
        raise KeyError(card, held, TEXT)
    except KeyError as error:
        error.add_note(TEXT)
        raise GatewayDown(f"{card} {held} {TEXT}") from error


async def explode_later(call):
    explode(call)


def chart(where, middleware=()):
    busy = {
        "call": State(invoke=Invoke(explode, retry=TWICE, middleware=middleware)),
        "async call": State(invoke=Invoke(explode_later, retry=TWICE)),
        "listener": State(entry=lambda step: step.emit("busy", step.payload)),
        "timer": State(after={1: To("idle", do=explode)}),
        "result": State(invoke=Invoke(lambda call: call.payload, on_done=To("idle", do=explode))),
    }
    states = {"idle": State(on={"go": "busy"}), "busy": busy[where]}
    machine = Machine("m", initial="idle", context={"card": CONTEXT}, states=states)
    if where == "listener":
        machine.on_output("busy", retry=TWICE)(explode)
    return machine


def events():
    return [event for envelope in envelopes if (event := envelope.get_event())]


def leaked(text):
    return [secret for secret in SECRETS if secret in text]


def sent():
    return b"".join(envelope.serialize() for envelope in envelopes).decode()


@pytest.fixture
def fail(mount, clock):
    def fail(where, middleware=()):
        mount(chart(where, middleware)).objects.create().send("go", PAYLOAD)
        clock.advance(1)

    return fail


@pytest.fixture(params=["defaults", "events from logs"])
def either_sentry(request):
    """The second is what sentry-sdk 2 does by default."""
    if request.param != "defaults":
        request.getfixturevalue("events_from_logs")


@pytest.fixture
def events_from_logs():
    integration = LoggingIntegration(event_level=logging.ERROR)
    client = sentry_sdk.Client(dsn=DSN, transport=Collecting, integrations=[integration])
    with sentry_sdk.new_scope() as scope:
        scope.set_client(client)
        yield
    client.close()


@pytest.mark.parametrize("where", ["call", "async call", "listener", "timer", "result"])
def test_sentry_gets_the_traceback_once_and_no_data(fail, where, either_sentry):
    fail(where)
    [event] = events()
    assert "of app.thing.state" in sent()
    cause, error = event["exception"]["values"]
    assert (cause["type"], error["type"], error["module"]) == ("KeyError", "GatewayDown", __name__)
    frame = error["stacktrace"]["frames"][-1]
    assert (frame["function"], frame["module"]) == ("explode", __name__)
    assert frame["context_line"].strip().startswith("raise GatewayDown(")
    assert leaked(sent()) == []
    assert leaked("".join(span.to_json() for span in exporter.get_finished_spans())) == []


def test_the_secrets_would_be_seen_if_they_were_sent(fail, settings):
    settings.STATEKIT = {"LOG_TRACEBACKS": True}
    fail("call")
    assert leaked(sent()) == SECRETS


@pytest.mark.parametrize("layer", [Logging(), Recover()], ids=["Logging", "Recover"])
def test_middleware_that_logs_sends_no_data(fail, layer, events_from_logs):
    fail("call", [layer])
    assert "django_statekit.middleware" in [event["logger"] for event in events()]
    assert leaked(sent()) == []


def test_a_timer_that_fails_during_a_request_is_reported_without_its_body(
    mount, lag, client, settings
):
    row = mount(chart("timer")).objects.create()
    row.send("go")
    lag(timedelta(seconds=1))

    def view(request):
        with suppress(EventRefused):
            row.send("go", request.POST["card"])
        return HttpResponse()

    settings.ROOT_URLCONF = type("URLs", (), {"urlpatterns": [path("pay", view)]})
    client.post("/pay", {"card": PAYLOAD})
    [event] = events()
    assert "request" in event
    assert leaked(sent()) == []


def test_an_executor_reports_in_the_same_way(either_sentry):
    with Executor(chart("listener"), on_output=lambda name, card: {}[card]) as executor:
        executor.send("go", PAYLOAD)
    assert "KeyError" in [event["exception"]["values"][-1]["type"] for event in events()]
    assert leaked(sent()) == []


def test_admins_are_mailed_the_traceback_and_no_data(fail, settings, mailoutbox, monkeypatch):
    settings.ADMINS = ["ops@example.com"] if hasattr(settings, "TASKS") else [("", "o@example.com")]
    handler = AdminEmailHandler(include_html=True)
    handler.setLevel(logging.ERROR)
    monkeypatch.setattr(logging.getLogger("django_statekit"), "handlers", [handler])
    fail("call")
    [mail] = mailoutbox
    assert "raise GatewayDown(" in mail.body
    assert leaked(mail.subject + mail.body + mail.alternatives[0].content) == []
