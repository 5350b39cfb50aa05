"""Finds what a chart can run with but probably does not mean. Any guard may pass."""

import re
from collections.abc import Collection, Iterable, Iterator
from datetime import timedelta

from django_statekit.charts.errors import suggestion
from django_statekit.charts.nodes import (
    INTERNAL,
    Chart,
    Finding,
    Invocation,
    Node,
    Timer,
    Transition,
    is_wildcard,
    names_event,
    wildcard_matches,
)


def lint(chart: Chart, declared_events: Collection[str]) -> list[Finding]:
    reached = _reachable([chart.root])
    found = [
        *chart.tolerated,
        *_unreachable(chart, reached),
        *_dead_ends(chart, reached),
        *_restarted_timers(chart),
        *_restarted_by_errors(chart),
        *_swallowed(chart),
        *_misspelt_events(chart, declared_events),
        *_done_but_compensated(chart),
        *_never_released(chart),
    ]
    return [Finding(f.code, f'Machine "{chart.name}": {f.message}', f.state) for f in found]


def _takeable(node: Node) -> Iterator[Transition]:
    for event, branches in (*node.on.items(), ("", node.always)):
        if node.kind == "compound" and not node.finals and event == node.done_event:
            continue
        for transition in branches:
            yield transition
            if transition.guard is None:
                break


def _reachable(start: Iterable[Node]) -> set[Node]:
    reached: set[Node] = set()
    targeted: set[Node] = set()
    targets = list(start)
    while targets:
        target = targets.pop()
        if target in targeted:
            continue
        targeted.add(target)
        targets += target.initial
        if target.kind == "history" and target.parent and not target.initial:
            targets.append(target.parent)
        for node in (target, *target.ancestors()):
            if node in reached:
                break
            reached.add(node)
            if node.kind == "parallel":
                targets += node.children.values()
            targets += (state for transition in _takeable(node) for state in transition.targets)
    return reached


def _unreachable(chart: Chart, reached: set[Node]) -> Iterator[Finding]:
    for node in chart.nodes.values():
        if node not in reached and node.parent in reached:
            problem = f"{node} can never be reached. Add a transition to it, or remove it."
            yield Finding("unreachable", problem, node.path)


def _leavable(reached: set[Node]) -> set[Node]:
    """The states that can be left whichever of their descendants are active."""
    leavable: set[Node] = set()
    for node in reached:
        done_event = node.done_event
        for transition in _takeable(node):
            # on_done is no way out for a descendant that keeps the state from finishing.
            if transition.event != done_event and any(
                node.children or target is not node for target in transition.targets
            ):
                leavable.add(node)
            for target in transition.targets:
                # Leaving a parallel state from one region exits the other regions too.
                for above in node.ancestors():
                    if above.contains(target):
                        break
                    if above.kind == "parallel":
                        leavable.add(above)
    return leavable


def _dead_ends(chart: Chart, reached: set[Node]) -> Iterator[Finding]:
    leavable = _leavable(reached)
    for node in chart.nodes.values():
        parent = node.parent
        if node.kind != "atomic" or node not in reached or not parent:
            continue
        has_nowhere_to_go = parent.kind == "parallel" or len(parent.children) == 1
        if has_nowhere_to_go and (node.on or node.invocations or node.joins):
            continue
        if leavable.isdisjoint((node, *node.ancestors())):
            problem = f"{node} has no way out and is not final. Add a transition, or use Final()."
            yield Finding("dead_end", problem, node.path)


def _restarted_timers(chart: Chart) -> Iterator[Finding]:
    for node in chart.nodes.values():
        # A deadline on a field is the same on every visit.
        timers = {timer.event: timer for timer in node.timers if not timer.field}
        if not timers:
            continue
        longest = max(timers.values(), key=_length)
        for transition in _takeable(node):
            if not transition.reenter or transition.explicit_reenter:
                continue
            if not all(target is node or node.contains(target) for target in transition.targets):
                continue
            own = timers.get(transition.event)
            if not transition.targets or (own and not 0 <= _length(own) < _length(longest)):
                continue
            cause = f'its timer "{own.label}"' if own else f'"{transition.event or "always"}"'
            yield Finding(
                "timer_restarted",
                f"in {node}, {cause} enters the state again and restarts the timer "
                f'"{longest.label}", '
                "which may then never fire. Drop the target to keep the timer running. In a "
                "chart written in Python, reenter=True says that this is meant.",
                node.path,
            )


def _restarted_by_errors(chart: Chart) -> Iterator[Finding]:
    """A deadline that a failed call leads back to. A timer that leads back too is only a pause."""
    failures = [
        (call, transition.targets, _reachable(transition.targets))
        for call in chart.invocations.values()
        for transition in call.node.on.get(call.error_event, ())
        if not transition.explicit_reenter
    ]
    for timer in chart.timers.values() if failures else ():
        node = timer.node
        ways_out = [target for each in node.on.get(timer.event, ()) for target in each.targets]
        if timer.field or not ways_out or node in _reachable(ways_out):
            continue
        ahead = _reachable([node])
        for call, targets, after_failure in failures:
            stays = all(each is node or node.contains(each) for each in (call.node, *targets))
            is_cycle = call.node in ahead and node in after_failure
            if is_cycle and not stays and not node.can_coexist(call.node):
                problem = (
                    f'a failure of "{call.label}" in {call.node} leads back to {node} and restarts '
                    f'its timer "{timer.label}". Put the timer on a parent of both states. In a '
                    "chart written in Python, reenter=True on the on_error says that this is meant."
                )
                yield Finding("timer_restarted", problem, node.path)
                break


def _length(timer: Timer) -> float:
    """Negative when only a step can tell."""
    return timer.delay.total_seconds() if isinstance(timer.delay, timedelta) else -1


def _swallowed(chart: Chart) -> Iterator[Finding]:
    # For each state: the state, label and event of the nearest timer and invocation at or above it.
    awaited: dict[Node | None, dict[str, tuple[Node, str, str]]] = {None: {}}
    for node in chart.nodes.values():
        inherited = awaited[node.parent]
        work = [("timer", timer.label, timer.event) for timer in node.timers]
        work += [("result", call.label, call.done_event) for call in node.invocations]
        work += [("result", join.label, join.done_event) for join in node.joins]
        own = {kind: (node, label, event) for kind, label, event in work if event in node.on}
        awaited[node] = inherited | own
        for wildcard in node.wildcards:
            for kind, (above, label, event) in inherited.items():
                if node.on[wildcard] and event not in node.on and wildcard_matches(wildcard, event):
                    problem = (
                        f'the wildcard "{wildcard}" in {node} also takes the {kind} "{label}" of '
                        f"{above}, which then never sees it. Name the events, or move the wildcard "
                        "up to that state."
                    )
                    yield Finding(f"{kind}_swallowed", problem, node.path)


def _misspelt_events(chart: Chart, declared: Collection[str]) -> Iterator[Finding]:
    by_spelling = {spelling: name for name in sorted(declared) for spelling in _spellings(name)}
    for node in chart.nodes.values():
        for event in node.on:
            if event in declared or is_wildcard(event):
                continue
            if near := [by_spelling[each] for each in _spellings(event) if each in by_spelling]:
                problem = (
                    f'{node} handles "{event}", which is nearly the declared event "{near[0]}" but '
                    "has none of its permission, assignment or payload. Correct the name or, if "
                    f'it is another event, declare it: events={{"{event}": Event()}}.'
                )
                yield Finding("misspelt_event", problem, node.path)


def _spellings(name: str) -> list[str]:
    """Two names share one if a letter was added, dropped, changed or moved.

    Digits are never dropped, since "step1" and "step2" differ on purpose.
    """
    text = re.sub(r"[\s_.-]", "", name.casefold())
    shorter = (text[:at] + text[at + 1 :] for at, letter in enumerate(text) if not letter.isdigit())
    return [text, *shorter] if len(text) > 2 else [text]


def _done_but_compensated(chart: Chart) -> Iterator[Finding]:
    timers = {timer.event: f'the timer "{timer.label}"' for timer in chart.timers.values()}
    for call in chart.invocations.values():
        if call.definition.compensate is None:
            continue
        node = call.node
        on_success = [set(transition.targets) for transition in node.on.get(call.done_event, ())]
        for transition in _leaving(chart, call):
            if transition.compensate is None and set(transition.targets) in on_success:
                cause = timers.get(transition.event, f'"{transition.event}"')
                yield Finding(
                    "done_but_compensated",
                    f'in {transition.source}, {cause} goes where the success of "{call.label}" '
                    "does, but undoes that call. Pass compensate=False to its To() to keep the "
                    "call's effect, or compensate=True if it is to be undone.",
                    transition.source.path,
                )


def _leaving(chart: Chart, call: Invocation) -> Iterator[Transition]:
    """The transitions that can end a call's state before the call does."""
    node = call.node
    for source in (*node.ancestors(), node, *filter(node.contains, chart.nodes.values())):
        for transition in _takeable(source):
            if transition.event in ("", call.done_event, call.error_event):
                continue
            stays = (source is node and not transition.reenter) or node.contains(source)
            if any(not (stays and node.contains(target)) for target in transition.targets):
                yield transition


def _never_released(chart: Chart) -> Iterator[Finding]:
    handled = {key for node in chart.nodes.values() for key in node.on}
    handled = {key for key in handled if not key.startswith(INTERNAL)}
    for node in chart.nodes.values():
        for event in node.deferred:
            if not any(names_event(key, event) or names_event(event, key) for key in handled):
                hint = suggestion(event, sorted(handled)) or " Add a transition for it."
                problem = f'{node} defers "{event}", which no state handles.{hint}'
                yield Finding("never_released", problem, node.path)
