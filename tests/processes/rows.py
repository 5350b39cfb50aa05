"""Making rows, and looking at them."""

from .models import Errand, Ticket


def arm(seconds):
    ticket = Ticket.objects.create()
    ticket.send("wait", seconds)
    return ticket


def start(event, payload=None):
    errand = Errand.objects.create()
    errand.send(event, payload)
    return errand


def state_of(row):
    return type(row).objects.using(row._state.db).get(pk=row.pk).state


def is_in(state, *rows):
    """A condition to wait for."""
    found = type(rows[0]).objects.filter(pk__in=[row.pk for row in rows], state=state)
    return lambda: found.count() == len(rows)


def events(row):
    """Its history after creation. Of the library's own events, only the kind."""
    names = [entry.event for entry in row.state_machine.history()][1:]
    return [name.split(".")[1] if "." in name else name for name in names]
