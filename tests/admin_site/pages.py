"""Reads and posts admin pages as a browser would."""

import html
import re
from html.parser import HTMLParser

from django.contrib.admin.utils import quote as quote_key

from django_statekit.admin.panel import Button
from django_statekit.rows.bound_machine import machine_of

ORDERS = "/bare/admin_site/order/"
CUSTOM_ORDERS = "/custom/admin_site/order/"
JOBS = "/bare/django_statekit/job/"


class _Inputs(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.values, self.buttons = {}, []
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "button" and given.get("name") == "_statekit":
            self.buttons.append(given["value"])
        unsent = given.get("type") in ("submit", "checkbox") and "checked" not in given
        if tag == "input" and "name" in given and not unsent:
            self.values.setdefault(given["name"], []).append(given.get("value", ""))
            if "checked" in given:
                self.values[given["name"]] = ["on"]


def inputs(response):
    return _Inputs(response).values


def buttons(response):
    return _Inputs(response).buttons


def text(response, within=None):
    markup = response.text
    if within:
        markup = markup.split(f'id="{within}"')[1].split("</section>")[0].partition(">")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def said(response):
    return " ".join(
        html.unescape(re.sub("<[^>]+>", "", str(m))) for m in response.context["messages"]
    )


def url(row, site="bare"):
    return f"/{site}/{row._meta.app_label}/{row._meta.model_name}/{quote_key(str(row.pk))}/change/"


def filled(client, row, event, typed=None, *, field=None, site="bare", edits=None):
    """What the row's page posts when its button for `event` is pressed."""
    name = Button(machine_of(type(row), field), event).name
    data = inputs(client.get(url(row, site))) | {"_statekit": name} | (edits or {})
    return data | {f"{name}-{key}": value for key, value in (typed or {}).items()}


def press(client, row, event, typed=None, *, site="bare", **options):
    data = filled(client, row, event, typed, site=site, **options)
    return client.post(url(row, site), data, follow=True)


def ask(client, listing, action, rows, everything=False):
    data = {"action": action, "index": 0, "select_across": int(everything)}
    return client.post(listing, data | {"_selected_action": [row.pk for row in rows]}, follow=True)


def act(client, listing, action, rows, typed=None, everything=False):
    confirmation = ask(client, listing, action, rows, everything)
    return client.post(listing, inputs(confirmation) | (typed or {}), follow=True)


def state(row, field="state"):
    row.refresh_from_db()
    return getattr(row, field)
