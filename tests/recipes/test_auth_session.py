import logging
import traceback
from datetime import timedelta

import pytest
from pydantic import SecretStr

from django_statekit import EventRefused
from django_statekit.recipes import auth_session
from tests.recipes.helpers import DAY, heard, lasts, refused

GRANT = {"access_token": "one", "refresh_token": "again", "expires_in": 600, "user": {"id": 7}}
TOKEN = "s3cr3t-t0k3n"


def signed_in(machine, grant=GRANT):
    assert machine.send("login", {"password": "pw"}) == "authenticating"
    assert machine.send("success", grant) == "authenticated"
    return machine


@pytest.mark.parametrize(("lifetime", "wait"), [(600, 540), (timedelta(hours=2), 7140), (30, 15)])
def test_it_refreshes_ahead_of_each_tokens_own_expiry(run, lifetime, wait):
    chart = auth_session()
    asked, machine = heard(chart, "refresh"), signed_in(run(chart))
    assert machine.wait(540) == "refreshing"
    machine.send("success", {"token": "two", "expires_in": lifetime, **asked[0]})
    context = machine.context
    assert [t.get_secret_value() for t in (context.token, context.refresh_token)] == [
        "two",
        "again",
    ]
    assert context.user == {"id": 7}
    assert lasts(machine, "authenticated", wait)


@pytest.mark.parametrize("grant", [None, "bare token", {"expires_at": "9999-12-31T23:59-05:00"}])
def test_with_no_expiry_in_sight_it_waits_for_token_expired(run, grant):
    machine = signed_in(run(auth_session()), grant)
    assert machine.wait(DAY) == "authenticated"
    assert [machine.send("token_expired") for _ in range(2)] == ["refreshing"] * 2


@pytest.mark.parametrize(("event", "error"), [("logout", None), ("failure", "revoked")])
def test_leaving_while_refreshing_forgets_the_session_for_good(run, event, error):
    machine = signed_in(run(auth_session()))
    machine.send("token_expired")
    late = {**GRANT, "reply_to": machine.context.request_id}
    assert machine.send(event, "revoked") == machine.wait(DAY) == "unauthenticated"
    context = machine.context
    assert (context.token, context.refresh_token, context.user) == (None, None, None)
    assert context.error == error
    assert refused(machine, "success", late).code == "wrong_state"
    machine.send("login")
    for reply in ("success", "failure"):
        assert refused(machine, reply, late).code == "guard_failed"


def test_a_restored_session_keeps_its_own_expiry(run):
    machine = run(auth_session())
    expiry = machine.clock.now() + timedelta(seconds=300)
    saved = {"token": "one", "expires_at": expiry.isoformat()}
    machine.send("restore_session", saved)
    assert lasts(machine, "authenticated", 240)
    machine.send("logout")
    machine.wait(60)
    assert "expired" in refused(machine, "restore_session", saved).reason
    assert machine.send("restore_session", saved | {"refresh_token": "again"}) == "refreshing"
    machine.send("logout")
    assert machine.send("restore_session") == "authenticating"


@pytest.mark.parametrize("lifetime", ["soon", 1e300])
def test_an_unusable_expiry_is_refused(run, lifetime):
    machine = run(auth_session())
    machine.send("login")
    assert list(refused(machine, "success", {"expires_in": lifetime}).errors) == ["expires_in"]


@pytest.mark.parametrize(
    "payload",
    [
        TOKEN,
        SecretStr(TOKEN),
        TOKEN.encode(),
        [TOKEN],
        {TOKEN: 1},
        {"sealed": TOKEN},
        {"user": {"sealed": SecretStr("{}"), "token": TOKEN}},
        {"token": TOKEN, "refresh_token": TOKEN, "expires_in": 100},
        {"accessToken": TOKEN, "id_token": TOKEN, "user": {"token": TOKEN}},
        {"data": {"token": TOKEN}},
        {"token": [TOKEN], "expires_in": TOKEN, "expires_at": TOKEN, "reply_to": TOKEN},
        {"token": f"{TOKEN}\0"},
    ],
    ids=lambda payload: "",
)
def test_a_token_shows_nowhere_however_it_is_sent(run, payload, caplog):
    caplog.set_level(logging.DEBUG, "django_statekit")
    chart, shown = auth_session(), []
    chart.on_output("refresh")(lambda call: shown.extend([call, call.payload, call.context]))
    machine = run(chart)
    events = "login failure restore_session logout login success token_expired success logout"
    for event in events.split():
        try:
            shown.append(machine.driver.send(event, payload))
        except EventRefused as refusal:
            shown += [traceback.format_exception(refusal), vars(refusal)]
            machine.driver.send(event)
        machine.wait(0)
        shown += [machine.context, vars(machine.context), machine.driver.snapshot]
    if row := getattr(machine.driver, "row", None):
        history = list(row.state_machine.history().values())
        assert len(history) == 10
        shown += history
    assert TOKEN not in repr(shown) + caplog.text
