"""Reads and posts admin pages as a browser would."""

import html
import re
from html.parser import HTMLParser

from django.contrib.admin.utils import quote as quote_key

from django_statekit.admin.buttons import Button
from django_statekit.rows.bound_machine import machine_of

from .models import Order

ORDERS = "/bare/admin_site/order/"
CUSTOM_ORDERS = "/custom/admin_site/order/"
JOBS = "/bare/django_statekit/job/"


class _Inputs(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.values, self.buttons = {}, []
        self.select = self.textarea = None
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        name, kind = given.get("name"), given.get("type")
        if tag == "button" and name == "_statekit":
            self.buttons.append(given["value"])
        elif tag == "select":
            self.select = given
        elif tag == "option" and "name" in self.select:
            name = self.select["name"]
            if "multiple" in self.select:
                if "selected" in given:
                    self.values.setdefault(name, []).append(given["value"])
            elif "selected" in given or name not in self.values:
                self.values[name] = [given["value"]]
        elif tag == "textarea":
            self.textarea = name
        elif tag == "input" and kind in ("checkbox", "radio"):
            if "checked" in given:
                self.values.setdefault(name, []).append(given.get("value", "on"))
        elif tag == "input" and name and kind not in ("submit", "file"):
            value = given.get("value") or ""
            self.values.setdefault(name, []).append(re.sub("[\r\n]", "", value))

    def handle_data(self, data):
        if self.textarea:
            self.values[self.textarea] = [re.sub("\r?\n", "\r\n", data.removeprefix("\n"))]
            self.textarea = None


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


def link(page, label):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>[^<]*{label}', page.text)[1])


def make(*states, **fields):
    return [Order.objects.create(state=state, **fields) for state in states]


def actions(page):
    form = page.context["action_form"]
    return [name for name, _ in form.fields["action"].choices][1:] if form else []


def ask(client, listing, action, rows, everything=False):
    data = {"action": action, "index": 0, "select_across": int(everything)}
    return client.post(listing, data | {"_selected_action": [row.pk for row in rows]}, follow=True)


def act(client, listing, action, rows, typed=None, everything=False):
    confirmation = ask(client, listing, action, rows, everything)
    return client.post(listing, inputs(confirmation) | (typed or {}), follow=True)


def state(row, field="state"):
    row.refresh_from_db()
    return getattr(row, field)
