import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest

from django_statekit import ChartError, Machine
from django_statekit.formats.diagrams import svg

from .drawn import AWKWARD_NAMES, awkward, microwave, order

needs_graphviz = pytest.mark.skipif(not find_spec("pygraphviz"), reason="needs pygraphviz")


def groups(drawing, css_class):
    """The lines of text in each element of a class."""
    return [
        [text.text.replace("\xa0", " ") for text in group.findall(".//{*}text")]
        for group in ElementTree.fromstring(drawing).findall(".//{*}g")
        if css_class in group.get("class", "").split()
    ]


def test_mermaid_has_boxes_regions_and_captions():
    lines = [line.strip() for line in microwave.to_mermaid().splitlines()]
    assert lines[0] == "stateDiagram-v2"
    assert {'state "on" as s2 {', "--", "[*] --> s1", "s9 --> [*]"} < set(lines)
    assert "s7 --> s8 : start #91;door_closed#93;" in lines
    assert "s8 --> s7 : after cooking_time" in lines


def test_mermaid_lights_a_snapshot_or_a_stored_value():
    assert order.to_mermaid(order.start().snapshot) == order.to_mermaid("cart")
    assert "class s1 active\n" in order.to_mermaid("cart")
    assert order.to_mermaid("removed") == order.to_mermaid()


def test_names_stay_text_in_mermaid():
    written = re.findall(r'state "(.*)" as', awkward.to_mermaid())
    assert all(re.fullmatch(r"([\w ]|#\d+;)+", name) for name in written)
    read = [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), name) for name in written]
    assert read == AWKWARD_NAMES
    assert "direction LR" not in awkward.to_mermaid()


@needs_graphviz
def test_names_stay_text_in_svg():
    drawing = awkward.to_svg(notes={AWKWARD_NAMES[0]: "<a href='x'>\x00"})
    states = groups(drawing, "state")
    assert sorted(lines[0] for lines in states) == sorted(AWKWARD_NAMES)
    assert [AWKWARD_NAMES[0], "<a href='x'>"] in states
    assert {" ".join(lines) for lines in groups(drawing, "transition")} == {"", *AWKWARD_NAMES}
    assert not re.search("<(script|a|title)\\b", drawing)


@needs_graphviz
def test_svg_shows_active_states_notes_timers_and_marks():
    drawing = order.to_svg("fulfilment.shipped", notes={"fulfilment": "7 rows"})
    assert drawing.startswith("<svg")
    assert groups(drawing, "active") == [["fulfilment", "7 rows"], ["shipped"]]
    assert groups(drawing, "timer") == [["after 30m"]]
    assert groups(drawing, "history") == [["H"]]
    assert len(groups(drawing, "final")) == 4
    assert ["charging", "invoke charge_card"] in groups(drawing, "state")
    assert ["checkout [has_items]"] in groups(drawing, "transition")


@needs_graphviz
def test_threads_each_get_their_own_drawing():
    values = ["cart", "on_hold", "expired", "completed"]
    with ThreadPoolExecutor() as pool:
        drawings = list(pool.map(order.to_svg, values))
    assert [groups(drawing, "active") for drawing in drawings] == [[[v]] for v in values]


@needs_graphviz
def test_a_large_chart_is_refused_as_svg_but_not_as_text():
    rows = [("next", f"n{n}", f"n{n + 1}") for n in range(svg.MAX_STATES)]
    machine = Machine.from_table("long", "n0", rows)
    with pytest.raises(ChartError, match="301 states"):
        machine.to_svg()
    assert "<b>n300</b>" in machine.to_dot()


@needs_graphviz
@pytest.mark.parametrize(
    ("program", "message"),
    [("import os; os._exit(3)", "exit status 3"), ("import time; time.sleep(60)", "not finish")],
)
def test_a_layout_that_dies_or_hangs_is_an_error(monkeypatch, program, message):
    monkeypatch.setattr(svg, "_PROGRAM", program)
    monkeypatch.setattr(svg, "MAX_SECONDS", 0.1 if "sleep" in program else 20)
    with pytest.raises(ChartError, match=message):
        order.to_svg(notes={"cart": message})


def test_svg_without_pygraphviz_names_the_extra(monkeypatch):
    monkeypatch.setattr(svg, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"\[diagrams\]"):
        order.to_svg()
