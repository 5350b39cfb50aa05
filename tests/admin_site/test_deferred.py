from django_statekit import Final, State, To
from tests.charts.helpers import chart

from .models import Order
from .pages import press, said, text


def test_the_page_says_that_an_event_waits(admin_client, mount):
    busy = State(defer="pay", on={"pay": To("paid", guard=lambda step: False)})
    row = mount(chart({"busy": busy, "paid": Final()}), Order).objects.create()
    page = press(admin_client, row, "pay")
    assert said(page).startswith("“Pay” was deferred.")
    assert "Pay Deferred until a state can take it Sent by admin." in text(page, "statekit-state")
    assert "Pay (deferred)" in text(page)
