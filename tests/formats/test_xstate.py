import gc
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from django_statekit import (
    At,
    ChartError,
    Event,
    EventRefused,
    Executor,
    Invoke,
    Machine,
    VirtualClock,
)
from django_statekit.formats.xstate import source
from django_statekit.retry import Retry

REVIEW = Path(__file__).parent / "fixtures" / "review_v5.json"
NOW = datetime(2030, 1, 1, tzinfo=UTC)
COUNT = "inline:Révision.First draft#hand in[0]#transition[0]"


class Log(dict):
    """Actions that record their own names."""

    def __init__(self):
        self.seen = []

    def __missing__(self, name):
        return lambda step: self.seen.append(name)


def count(step):
    step.context["rounds"] += 1


def review(config=REVIEW, **options):
    given = {
        "actions": {COUNT: count},
        "guards": {"Is it long enough?": lambda step, params: step.payload >= params["words"]},
        "services": {"check spelling": lambda call: None},
        "delays": {"patience": timedelta(days=2)},
    }
    return Machine.from_xstate(config, **given | options)


def chart(a, **root):
    return {"id": "m", "initial": "a", "states": {"a": a, "b": {}}, **root}


def run(config, *events, **options):
    """The final state, and the actions that the events ran."""
    log = Log()
    machine = Machine.from_xstate(config, actions=log, **options)
    snapshot = machine.start().snapshot
    log.seen.clear()
    for event in events:
        snapshot = machine.transition(snapshot, event).snapshot
    return snapshot.value, log.seen


TEXT = REVIEW.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "config",
    [REVIEW, str(REVIEW), TEXT, "\ufeff" + TEXT, TEXT.encode("utf-8-sig"), json.loads(TEXT)],
    ids=["path", "path as text", "text", "marked text", "marked bytes", "dict"],
)
def test_an_editor_export_runs(config):
    machine = review(config)
    draft = machine.start().snapshot
    assert draft.tags == {"editable"}
    assert machine.transition(draft, "hand in", 99).snapshot.value == "First draft"
    result = machine.transition(draft, "hand in", 100, now=NOW)
    assert result.snapshot.context == {"rounds": 1}
    assert result.timers == [("En révision|after patience", NOW + timedelta(days=2))]
    [(name, request)] = result.invocations
    assert request.input == {"language": "fr"}
    assert machine.finish(result.snapshot, name, None).snapshot.value == "Printed"
    assert machine.finish(result.snapshot, name, {}, failed=True).snapshot.value == "First draft"


def test_missing_implementations_are_listed_together():
    with pytest.raises(ChartError) as error:
        Machine.from_xstate(REVIEW)
    for name in (COUNT, "Is it long enough?", "check spelling", "patience"):
        assert f'"{name}"' in str(error.value)


@pytest.mark.parametrize("kind", ["actions", "guards", "services", "delays"])
def test_a_lenient_load_fails_on_reaching_what_is_missing(kind):
    machine = review(strict=False, **{kind: {}})
    draft = machine.start().snapshot
    with pytest.raises(ChartError, match=f"no implementation.*{kind}="):
        machine.transition(draft, "hand in", 100)


def test_an_imported_chart_takes_a_name_types_and_permissions():
    @dataclass
    class Context:
        rounds: int = 5

    events = {"hand in": Event(payload=int, permission="docs.submit")}
    machine = review(name="review", context=Context, events=events)
    assert (machine.name, machine.start().snapshot.context) == ("review", Context())
    with pytest.raises(EventRefused, match="payload"):
        machine.transition(machine.start().snapshot, "hand in", "many")


def test_a_service_is_tried_once_unless_it_is_an_invoke():
    [plain] = review().chart.invocations.values()
    services = {"check spelling": Invoke(print, Retry(attempts=4), timeout=7)}
    [tuned] = review(services=services).chart.invocations.values()
    assert plain.definition.retry.attempts == 1
    assert (tuned.definition.retry.attempts, tuned.timeout) == (4, timedelta(seconds=7))


def test_named_delays_of_one_length_stay_two_timers():
    config = chart({"after": {"x": "b", "y": "b", "z": "b", "1500": "b"}})
    machine = Machine.from_xstate(config, delays={"x": 2, "y": 2, "z": At("due")})
    waits = [(due - NOW).total_seconds() for _, due in machine.start(now=NOW).timers]
    assert waits == [2, 2, 1.5]


def test_params_reach_only_functions_that_ask_and_are_never_shared():
    seen = []
    actions = {
        "plain": lambda step, other=1: seen.append(other),
        "greedy": lambda step, params: seen.append(params["list"].pop()),
    }
    entry = [{"type": "plain", "params": {"other": 2}}, {"type": "greedy", "list": [3]}]
    machine = Machine.from_xstate(chart({"entry": entry}), actions=actions)
    machine.start()
    machine.start()
    assert seen == [1, 3, 1, 3]


@pytest.mark.parametrize(
    "action",
    [
        {"type": "xstate.raise", "event": {"type": "next"}},
        {"type": "xstate.raise", "params": {"event": "next"}},
    ],
)
def test_raise_is_built_in(action):
    assert run(chart({"on": {"go": {"actions": action}, "next": "b"}}), "go") == ("b", [])


@pytest.mark.parametrize(
    ("guard", "passes"),
    [
        ({"type": "and", "guards": ["yes", "no"]}, False),
        ({"type": "xstate.or", "params": {"guards": ["no", "yes"]}}, True),
        ({"type": "not", "params": {"guard": "no"}}, True),
        ({"type": "stateIn", "params": {"stateValue": "#m.a"}}, True),
        ({"type": "stateIn", "params": {"stateValue": {"b": {}}}}, False),
    ],
)
def test_guards_combine(guard, passes):
    config = chart({"on": {"go": [{"target": "b", "guard": guard}, {}]}})
    guards = {"yes": lambda step: True, "no": lambda step: False}
    assert run(config, "go", guards=guards)[0] == ("b" if passes else "a")


@pytest.mark.parametrize("key", ["xstate.after.5.m.a", "xstate.after(5)#m.a", "xstate.after.*"])
def test_a_timer_is_known_by_its_xstate_name(key):
    machine = Machine.from_xstate(chart({"after": {"5": []}}, on={key: ".b"}))
    assert machine.fire(machine.start().snapshot, "a|after 5ms").snapshot.value == "b"
    assert not machine.events


@pytest.mark.parametrize(
    ("key", "failed"),
    [
        ("done.invoke.job", False),
        ("xstate.done.actor.job", False),
        ("xstate.done.*", False),
        ("error.platform.job", True),
        ("xstate.error.actor.*", True),
    ],
)
def test_a_result_is_known_by_its_xstate_name(key, failed):
    config = chart({"invoke": {"id": "job", "src": "work"}}, on={key: ".b"})
    machine = Machine.from_xstate(config, services={"work": print})
    started = machine.start().snapshot
    assert machine.finish(started, "a|job", None, failed=failed).snapshot.value == "b"
    assert machine.finish(started, "a|job", None, failed=not failed).snapshot.value == "a"
    assert not machine.events


@pytest.mark.parametrize("key", ["done.state.m.a", "xstate.done.state.m.a", "xstate.*"])
def test_completion_is_known_by_its_xstate_name(key):
    finishing = {"initial": "x", "states": {"x": {"type": "final"}}}
    assert run(chart(finishing, on={key: ".b"}))[0] == "b"


def test_a_nested_final_state_may_have_transitions():
    states = {"x": {"type": "final", "on": {"undo": "y"}}, "y": {}}
    assert run(chart({"initial": "x", "states": states}), "undo")[0] == "a.y"


def test_a_null_transition_hides_the_event_from_ancestors():
    assert run(chart({"on": {"go": None}}, on={"go": ".b"}), "go")[0] == "a"


@pytest.mark.parametrize(
    ("transition", "root", "version", "actions"),
    [
        ("a", {}, None, []),
        ("a", {}, 4, ["out", "in"]),
        ("a", {"predictableActionArguments": True}, None, ["out", "in"]),
        ("a", {"predictableActionArguments": True}, 5, []),
        ({"target": "a", "cond": "yes"}, {}, None, ["out", "in"]),
        ({"target": "a", "internal": True}, {}, None, []),
        ({"target": "a", "internal": False}, {}, 5, ["out", "in"]),
        ({"target": "a", "reenter": True}, {}, None, ["out", "in"]),
    ],
)
def test_a_self_transition_follows_its_version(transition, root, version, actions):
    config = chart({"entry": "in", "exit": "out", "on": {"go": transition}}, **root)
    assert run(config, "go", version=version, guards={"yes": lambda step: True})[1] == actions


@pytest.mark.parametrize(
    ("a", "differs"),
    [
        ({"entry": "in", "on": {"go": "a"}}, True),
        ({"initial": "x", "states": {"x": {"entry": "in"}}, "on": {"go": ".x"}}, True),
        ({"type": "parallel", "states": {"x": {}, "y": {}}, "on": {"go": ".x"}}, True),
        ({"on": {"go": "a"}}, False),
        ({"entry": "in", "on": {"go": "b"}}, False),
        ({"entry": "in", "initial": "x", "states": {"x": {}}, "on": {"go": ".x"}}, False),
    ],
)
def test_a_config_must_name_its_version_only_if_that_matters(a, differs):
    found = Machine.from_xstate(chart(a), strict=False).lint()
    assert ("no_version" in [finding.code for finding in found]) == differs
    assert run(chart(a), "go", version=4 + differs) == run(chart(a), "go")


def test_version_4_spellings():
    a = {
        "onExit": "out",
        "on": [
            {"event": "go", "target": "a", "in": "#m.b"},
            {"event": "go", "target": "a", "cond": "no"},
            {"event": "go", "target": "b"},
        ],
    }
    config = chart(a)
    config["states"] |= {"b": {"onEntry": "in", "on": {"": "c"}}, "c": {}}
    assert run(config, "go", guards={"no": lambda step: False}) == ("c", ["out", "in"])


def test_version_4_does_not_restart_an_active_child():
    config = chart({"entry": "in"}, on={"reset": {"target": ".a", "actions": "do"}, "go": ".b"})
    assert run(config, "reset", version=4) == ("a", ["do"])
    assert run(config, "go", "reset", version=4) == ("a", ["do", "in"])
    assert run(config, "reset", version=5) == ("a", ["do", "in"])


def region(name, **more):
    states = {
        "x": {"on": {f"move {name}": "y"}, "entry": f"+{name}.x"},
        "y": {"exit": f"-{name}.y"},
    }
    return {"initial": "x", "states": states, "entry": f"+{name}", **more}


@pytest.mark.parametrize(
    ("root", "a", "b", "value", "actions"),
    [
        (".a.x", None, None, "a.x|b.y", ["-a.y", "+a.x"]),
        (".a.y", None, None, "a.y|b.y", []),
        ("#m.a.x", None, None, "a.x|b.y", ["-b.y", "-a.y", "+a", "+a.x", "+b"]),
        (None, "a", None, "a.x|b.y", ["-a.y", "+a", "+a.x"]),
        (None, "a", "b", "a.x|b.x", ["-b.y", "-a.y", "+a", "+a.x", "+b", "+b.x"]),
        (None, None, "#m.a.x", "a.x|b.y", ["-a.y", "+a.x"]),
        (None, "#m.b.x", None, "a.y|b.x", ["-b.y", "-a.y", "+a", "+b.x"]),
    ],
)
def test_version_4_leaves_other_regions_as_they_are(root, a, b, value, actions):
    root, a, b = ({"on": {"go": target}} if target else {} for target in (root, a, b))
    states = {"a": region("a", **a), "b": region("b", **b)}
    config = {"id": "m", "type": "parallel", "states": states, **root}
    exported = Machine.from_xstate(config, actions=Log(), version=4).to_xstate()
    for written, version in ((config, 4), (json.dumps(exported), None)):
        assert run(written, "move a", "move b", "go", version=version) == (value, actions)


@pytest.mark.parametrize(
    ("config", "code", "message"),
    [
        (chart({}, context="{{() => ({n: 1})}}"), "no_context", "context="),
        (chart({"states": {"h": {"type": "history"}, "x": {}}}), "no_initial", 'such as "x"'),
        (chart({"type": "final", "initial": "x", "states": {"x": {}}}), "unused_type", "`states`"),
    ],
)
def test_an_unfinished_export_can_be_drawn_and_linted(config, code, message):
    with pytest.raises(ChartError, match=f"{message}.*strict=False"):
        Machine.from_xstate(config)
    machine = Machine.from_xstate(config, strict=False)
    assert code in [finding.code for finding in machine.lint()]
    assert machine.to_mermaid().startswith("stateDiagram")


@pytest.mark.parametrize("was_on", [True, False])
def test_loading_leaves_the_garbage_collector_as_it_was(was_on):
    try:
        (gc.enable if was_on else gc.disable)()
        with pytest.raises(ChartError):
            Machine.from_xstate(chart({"on": {"go": "nowhere"}}))
        review()
        assert gc.isenabled() is was_on
    finally:
        gc.enable()


def circular():
    config = {"initial": "a", "states": {}}
    config["states"]["a"] = config
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (chart({"activities": ["beep"]}), '"activities"'),
        (chart({"output": {"a": 1}}), '"output"'),
        (chart({"entyr": "x"}), 'Did you mean "entry"'),
        (chart({"on": {"go": {"target": "b", "gaurd": "x"}}}), 'Did you mean "guard"'),
        (chart({"on": {"go": {"target": "b", "guard": "x", "cond": "y"}}}), '"cond"'),
        (chart({"on": {"go": {"target": "b", "guard": False}}}), "guard"),
        (chart({"on": {"go": {"target": "b", "cond": False}}}), "guard"),
        (chart({"on": {"go": {"target": "b", "reenter": "no"}}}), "true or false"),
        (chart({"on": {"go": "bb"}}), 'Did you mean "b"'),
        (chart({"on": {"go": 3}}), "must be an object"),
        (chart({"on": {"go": {"on": 3}}}), '"on"'),
        (chart({"on": 3}), "must be an object"),
        (chart({"on": {"xstate.after.5.*": "b"}}), "not supported"),
        (chart({"on": [{"event": "*"}, {"event": "go"}]}), "Put it last"),
        (chart({"invoke": {"src": "x", "onSnapshot": "b"}}), '"onSnapshot"'),
        (chart({"entry": {"type": "xstate.assign"}}), '"xstate.assign"'),
        (chart({"entry": {"type": "xstate.raise", "event": "x", "delay": 5}}), '"xstate.raise"'),
        (chart({"entry": {"type": "raise", "event": "x", "delay": 5}}), '"xstate.raise"'),
        (chart({"after": {"1e99": "b"}}), "too long"),
        (chart({"after": {"-1": "b"}}), "zero seconds or more"),
        (chart({}, delimiter="/"), '"delimiter"'),
        (chart({}, initial={"target": "a", "actions": ["x"]}), '"actions"'),
        (chart({"id": "m", "on": {"go": "#m"}}), "share the id"),
        ('{"states": {"a": {}, "a": {}}}', '"a" twice'),
        ("{states: {}}", "line 1 column 2"),
        ("[]", "JSON object"),
        ("no-such-file.json", "no-such-file.json"),
        pytest.param("[" * 100_000, "nests deeper", id="deep"),
        (circular(), "nests deeper"),
    ],
)
def test_what_cannot_be_honoured_is_named(config, message):
    with pytest.raises(ChartError, match=message):
        Machine.from_xstate(config, actions=Log())


@pytest.mark.parametrize("limit", ["MAX_SIZE", "MAX_VALUES"])
def test_a_huge_config_is_refused(monkeypatch, limit):
    monkeypatch.setattr(source, limit, 10)
    with pytest.raises(ChartError, match="than the limit"):
        review()


def test_an_async_guard_is_refused():
    async def slow(step):
        return False

    with pytest.raises(ChartError, match="async"):
        review(guards={"Is it long enough?": slow})


@pytest.mark.parametrize(("written", "is_present"), [({}, True), ([{}], True), (None, False)])
@pytest.mark.parametrize("key", ["done", "onDone", "onError", "always"])
def test_an_empty_transition_hides_its_event_from_ancestors(key, written, is_present):
    def call(call):
        if key == "onError":
            raise OSError

    inner = {
        "done": {"initial": "end", "states": {"end": {"type": "final"}}, "onDone": written},
        "always": {"always": written},
    }.get(key, {"invoke": {"src": "call", key: written}})
    way_out = {"always": "caught"} if key == "always" else {"on": {"*": "caught"}}
    outer = {"initial": "inner", "states": {"inner": inner}, **way_out}
    config = {"initial": "outer", "states": {"outer": outer, "caught": {}}}
    clock = VirtualClock()
    executor = Executor(Machine.from_xstate(config, services={"call": call}), clock=clock)
    clock.advance(1)
    assert executor.snapshot.matches("outer") is is_present


@pytest.mark.parametrize("written", [{}, None, ""])
def test_an_empty_handler_or_timer_hides_its_event_from_ancestors(written):
    inner = {"on": {"go": written}, "after": {"5": written}}
    config = {"initial": "a", "on": {"*": ".caught"}, "states": {"a": inner, "caught": {}}}
    clock = VirtualClock()
    executor = Executor(Machine.from_xstate(config), clock=clock)
    clock.advance(1)
    assert executor.send("go").value == "a"


def test_a_target_with_decomposed_accents_is_told_apart():
    config = {"initial": "a", "states": {"a": {"on": {"go": "cafe\u0301"}}, "caf\xe9": {}}}
    with pytest.raises(ChartError, match="look alike"):
        Machine.from_xstate(config)
