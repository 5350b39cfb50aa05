"""Turns a chart as written into linked nodes, and refuses one that cannot run."""

import inspect
import unicodedata
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import timedelta
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

from django_statekit.middleware import Middleware, check_middleware
from django_statekit.retry import Retry, as_timedelta

from . import limits
from .codecs import ANY_PAYLOAD, context_codec
from .definition import (
    At,
    BaseState,
    Children,
    Every,
    Final,
    History,
    Invoke,
    Parallel,
    State,
    To,
    Version4To,
)
from .errors import ChartError, Unstorable, suggestion
from .names import duration_name, function_name, humanize, name_problem, plain
from .nodes import (
    INTERNAL,
    Chart,
    Finding,
    Invocation,
    Join,
    Kind,
    Node,
    Timer,
    Transition,
    internal_event,
    is_wildcard,
    work_name,
)
from .ticks import as_period, as_zone, period_name
from .timer_roles import assign_roles


def compile_chart(
    name: str, root: State, context: Any, middleware: Sequence[Middleware], imported: bool
) -> Chart:
    return _Compiler(name, middleware, imported).compile(root, context)


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def size_problem(depth: int, states: int) -> str | None:
    if depth > limits.CHART_DEPTH:
        return f"states nest deeper than the limit of {limits.CHART_DEPTH}."
    if states > limits.CHART_STATES:
        return f"it has more states than the limit of {limits.CHART_STATES:,}."
    return None


def timer_label(delay: Any) -> str:
    """Empty for a lambda."""
    if isinstance(delay, Every):
        since = f" since {delay.since}" if delay.since else ""
        return f"every {period_name(as_period(delay.period))}{since}"
    if isinstance(delay, At):
        sign = "-" if delay.shift < timedelta(0) else "+"
        return delay.field + (sign + duration_name(abs(delay.shift)) if delay.shift else "")
    return function_name(delay) if callable(delay) else duration_name(delay)


def is_async(function: Any) -> bool:
    called = function.func if isinstance(function, partial) else function
    return any(map(inspect.iscoroutinefunction, (called, type(called).__call__)))


def _collation_key(name: str) -> str:
    """A name as MySQL's default collations compare it."""
    letters = unicodedata.normalize("NFKD", name.rstrip().casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _kind(definition: BaseState | History) -> Kind:
    if isinstance(definition, History):
        return "history"
    if isinstance(definition, Final):
        return "final"
    if not getattr(definition, "states", None):
        return "atomic"
    return "parallel" if isinstance(definition, Parallel) else "compound"


class _Compiler:
    def __init__(self, name: str, middleware: Sequence[Middleware], imported: bool) -> None:
        self.name = name
        self.middleware = self.valid_middleware("its middleware", *listed(middleware))
        self.imported = imported
        self.nodes: dict[str, Node] = {}
        self.timers: dict[str, Timer] = {}
        self.invocations: dict[str, Invocation] = {}
        self.joins: dict[str, Join] = {}
        self.internal_events: set[str] = set()
        self.tolerated: list[Finding] = []

    def compile(self, definition: State, context: Any) -> Chart:
        root = self.add_node("", definition, None, 0)
        if not root.children:
            self.fail_or_warn("no_states", root, "it has no states.")
        for node in self.nodes.values():
            self.link(node)
        for node in self.nodes.values():
            self.check_links(node)
        codec = context_codec(self.name, context)
        return Chart(
            self.name,
            root,
            self.nodes,
            self.timers,
            self.invocations,
            codec,
            self.tolerated,
            self.joins,
        )

    def fail(self, problem: str) -> NoReturn:
        raise ChartError(f'Machine "{self.name}": {problem}')

    def fail_or_warn(self, code: str, node: Node, problem: str) -> None:
        """Fail, or leave a lint finding if the chart is imported, since XState accepts it."""
        if not self.imported:
            self.fail(problem)
        self.tolerated.append(Finding(code, problem, node.path))

    def add_node(self, key: Any, definition: Any, parent: Node | None, depth: int) -> Node:
        if problem := size_problem(depth, len(self.nodes)):
            self.fail(problem)
        name = plain(key)
        if parent and (problem := name_problem(name, reserved=".|")):
            self.fail(f"the name of a state in {parent} {problem}")
        path = f"{parent.path}.{name}" if parent and parent.path else name
        if not isinstance(definition, State | Final | History):
            self.fail(
                f'state "{path}" is {definition!r}. Use State(), Parallel(), Final() or History().'
            )
        label = getattr(definition, "label", None)
        if label is None:
            label = getattr(key, "label", None) or humanize(name)
        node = Node(name, path, parent, _kind(definition), len(self.nodes), definition, label)
        self.nodes[path] = node
        siblings: dict[str, str] = {}
        for child_key, child_definition in self.mapping(node, "states").items():
            child = self.add_node(child_key, child_definition, node, depth + 1)
            (node.histories if child.kind == "history" else node.children)[child.key] = child
            if (first := siblings.setdefault(_collation_key(child.key), child.path)) != child.path:
                self.fail_or_warn(
                    "name_collision",
                    child,
                    f'states "{first}" and "{child.path}" differ only by case, accents or trailing '
                    "spaces, so some databases cannot tell them apart. Rename one.",
                )
        if node.histories and not node.children:
            self.fail(f"{node} holds only history states. Give it a state to remember.")
        node.finals = tuple(child for child in node.children.values() if child.kind == "final")
        node.last = len(self.nodes) - 1
        return node

    def mapping(self, node: Node, option: str) -> Mapping[Any, Any]:
        value = getattr(node.definition, option, {})
        if not isinstance(value, Mapping):
            self.fail(f"`{option}` of {node} must be a dict, not {type(value).__name__}.")
        return value

    def link(self, node: Node) -> None:
        definition = node.definition
        if isinstance(definition, History):
            if definition.default is not None:
                node.initial = self.targets(node, definition.default, f"{node} defaults to")
            return
        node.entry = self.functions(node, "an entry action", definition.entry)
        node.exit = self.functions(node, "an exit action", definition.exit)
        tags = definition.tags
        node.tags = frozenset([tags] if isinstance(tags, str) else tags)
        if definition.output is not None:
            node.output = self.output(node, definition.output)
        if not isinstance(definition, State):
            return
        self.link_initial(node, definition)
        after = self.mapping(node, "after")
        node.timers = tuple(self.add_timer(node, delay, after[delay]) for delay in after)
        assign_roles(node)
        for invoke in listed(definition.invoke):
            if isinstance(invoke, Children):
                node.joins += (self.add_join(node, invoke),)
            else:
                node.invocations += (self.add_invocation(node, invoke),)
        if node.children:
            self.add_internal(node, node.done_event, "its on_done", definition.on_done)
        elif definition.on_done:
            self.fail_or_warn(
                "unused_transition",
                node,
                f"{node} has on_done but no child states, so it never finishes.",
            )
        for key, transitions in self.mapping(node, "on").items():
            event = plain(key)
            if problem := name_problem(event):
                self.fail(f"the name of an event in {node} {problem}")
            own = self.transitions(node, event, f'"{event}"', transitions)
            node.on[event] = node.on.get(event, ()) + own
        node.wildcards = tuple(sorted(filter(is_wildcard, node.on), key=len, reverse=True))
        node.always = self.transitions(node, "", "its always", definition.always)
        node.deferred = self.deferred(node, definition.defer)

    def output(self, node: Node, written: Any) -> Any:
        if node.parent and node.kind != "final":
            self.fail(f'{node} has an "output", which only a final state or the root can have.')
        if not callable(written):
            try:
                return ANY_PAYLOAD.store(written)
            except Unstorable as error:
                self.fail(f"the output of {node} cannot be used: {error}")
        if not (node.parent and node.parent.parent):
            self.fail(
                f"the output of {node} is a function, but no step follows the machine's end. Use "
                "a plain value, or step.emit() in an entry action."
            )
        return self.functions(node, "the output", written)[0]

    def deferred(self, node: Node, written: Any) -> tuple[str, ...]:
        events = sorted(written, key=str) if isinstance(written, Set) else listed(written)
        for event in map(plain, events):
            if problem := name_problem(event):
                self.fail(f"the name of an event in `defer` of {node} {problem}")
            if event.startswith(INTERNAL):
                self.fail(f'{node} defers "{event}", but timers and results cannot be deferred.')
        return tuple(map(plain, events))

    def link_initial(self, node: Node, definition: State) -> None:
        if node.kind != "compound":
            if definition.initial is not None:
                why = "enters all its children" if node.children else "has no child states"
                self.fail_or_warn(
                    "unused_initial",
                    node,
                    f'{node} has initial="{definition.initial}", but it {why}.',
                )
        elif definition.initial is None:
            self.fail(
                f'{node} needs an initial state, such as initial="{next(iter(node.children))}".'
            )
        else:
            path = str(plain(definition.initial)).removeprefix(".")
            node.initial = (self.find(node, path, f"{node} starts in", ""),)

    def check_links(self, node: Node) -> None:
        for event in node.on:
            if event.startswith(INTERNAL) and not (
                is_wildcard(event) or event in self.internal_events
            ):
                self.fail(f'{node} handles "{event}", but the prefix "{INTERNAL}" is reserved.')
        if node.kind == "history" and node.parent:
            for default in node.initial or node.parent.initial:
                if not node.parent.contains(default) or default in node.parent.histories.values():
                    self.fail(f"{node} needs a default that is an ordinary state in its parent.")

    def functions(self, node: Node, role: str, value: Any) -> tuple[Callable[..., Any], ...]:
        functions = listed(value)
        for function in functions:
            if not callable(function):
                self.fail(f"{role} of {node} is {function!r}, which is not a function.")
            if is_async(function):
                self.fail(
                    f'{role} of {node}, "{function_name(function)}", is async, but a step cannot '
                    "wait. Make it a plain function, or move the work to an Invoke."
                )
        return tuple(functions)

    def find(self, base: Node, path: str, subject: str, prefix: str) -> Node:
        start = f"{base.path}." if base.path else ""
        if path and (found := self.nodes.get(start + path)):
            return found
        near = [prefix + p[len(start) :] for p, node in self.nodes.items() if base.contains(node)]
        far = [f"#{p}" for p in self.nodes if f".{p}".endswith(f".{path}")]
        hint = f' Did you mean "{far[0]}"?' if far and path else suggestion(prefix + path, near)
        self.fail(f'{subject} "{prefix}{path}", which does not exist.{hint}')

    def targets(self, source: Node, written: Any, subject: str) -> tuple[Node, ...]:
        root = self.nodes[""]
        found = []
        for target in map(plain, listed(written)):
            if not isinstance(target, str):
                self.fail(f"{subject} {target!r}, which is not the name of a state.")
            if target == "#":
                found.append(root)
            elif target.startswith(("#", ".")):
                base = root if target[0] == "#" else source
                found.append(self.find(base, target[1:], subject, target[0]))
            else:
                found.append(self.find(source.parent or root, target, subject, ""))
        # A history state may stand for anything in its parent.
        areas = [node.parent if node.kind == "history" and node.parent else node for node in found]
        # In document order, two states conflict only if two neighbours do.
        for one, other in pairwise(sorted(areas, key=lambda node: node.order)):
            if not one.can_coexist(other):
                self.fail(f"{subject} both {one} and {other}, which are not in parallel regions.")
        return tuple(found)

    def transitions(self, node: Node, event: str, what: str, value: Any) -> tuple[Transition, ...]:
        found: list[Transition] = []
        for written in listed(value):
            to = To(written) if isinstance(written, str) else written
            if not isinstance(to, To):
                self.fail(f"{node} sends {what} to {to!r}. Use a state's name, To(), or a list.")
            if found and found[-1].guard is None:
                self.fail_or_warn(
                    "shadowed_branch",
                    node,
                    f"in {node}, branch {len(found) + 1} of {what} can never be taken, because the "
                    "one before it has no guard. Put the unguarded branch last.",
                )
            written_targets = () if to.target is None else to.target
            targets = self.targets(node, written_targets, f"{node} sends {what} to")
            if to.guard is not None:
                self.functions(node, "a guard", [to.guard])
            actions = self.functions(node, "an action", to.do)
            reenter = node in targets if to.reenter is None else to.reenter
            transition = Transition(
                node, event, targets, to.guard, actions, reenter, to.description
            )
            transition.explicit_reenter = bool(to.reenter) and not self.imported
            transition.is_version_4 = isinstance(to, Version4To)
            if not isinstance(to.compensate, bool | None):
                self.fail(
                    f"in {node}, `compensate` of {what} must be True or False. The function that "
                    "compensates belongs on the Invoke."
                )
            transition.compensate = to.compensate
            found.append(transition)
        return tuple(found)

    def add_internal(self, node: Node, event: str, what: str, value: Any) -> None:
        self.internal_events.add(event)
        if transitions := self.transitions(node, event, what, value):
            node.on[event] = transitions

    def duration(self, node: Node, what: str, value: Any) -> timedelta:
        try:
            return as_timedelta(value)
        except (TypeError, ValueError) as error:
            self.fail(f"{what} of {node} cannot be used: {error}")

    def valid_middleware(self, what: str, *middleware: Middleware) -> tuple[Middleware, ...]:
        try:
            check_middleware(middleware)
        except ValueError as error:
            self.fail(f"{what} cannot be used: {error}")
        return middleware

    def check_every(self, node: Node, every: Every) -> None:
        if every.since is not None and name_problem(every.since):
            self.fail(
                f"`since` of an Every in {node} must be the name of a date or datetime field."
            )
        try:
            as_period(every.period)
            if callable(every.tz):
                self.functions(node, "a time zone", every.tz)
            else:
                as_zone(every.tz)
        except (TypeError, ValueError) as error:
            self.fail(f"an Every in {node} cannot be used: {error}")

    def add_timer(self, node: Node, delay: Any, transitions: Any) -> Timer:
        if callable(delay):
            self.functions(node, "a delay", delay)
        elif isinstance(delay, Every):
            self.check_every(node, delay)
        elif not isinstance(delay, At):
            delay = self.duration(node, "a key in `after`", delay)
        if not (label := timer_label(delay)):
            first = next(iter(listed(transitions)), None)
            target = plain(first.target if isinstance(first, To) else first)
            label = f"delay to {target}" if target else "delay"
        name = work_name(node.path, f"after {label}")
        if name in self.timers:
            self.fail(
                f'{node} has two timers named "{label}", and pending timers are found by name. '
                "Merge them, or use functions with different names."
            )
        timer = Timer(name, node, internal_event("after", node.path, label), delay, label)
        self.timers[name] = timer
        self.add_internal(node, timer.event, f'its timer "{label}"', transitions)
        return timer

    def invocation_name(self, node: Node, label: str, kind: str) -> str:
        name = work_name(node.path, label)
        if problem := name_problem(label):
            self.fail(f"the name of an invocation in {node} {problem}")
        if name in self.invocations or name in self.timers or name in self.joins:
            self.fail(
                f'{node} has two invocations named "{label}", and pending work is found by name. '
                f"Give one {kind}(name=...)."
            )
        return name

    def add_join(self, node: Node, children: Children) -> Join:
        if problem := name_problem(children.relation):
            self.fail(f"the relation of Children in {node} {problem}")
        label = children.name or children.relation
        name = self.invocation_name(node, label, "Children")
        until = () if children.until is None else tuple(map(plain, listed(children.until)))
        for state in until:
            if problem := name_problem(state):
                self.fail(f'a state in `until` of "{label}" in {node} {problem}')
        on_exit = plain(children.on_exit)
        if on_exit is not None and (problem := name_problem(on_exit)):
            self.fail(f'the event in `on_exit` of "{label}" in {node} {problem}')
        done = internal_event("result", node.path, label)
        join = self.joins[name] = Join(name, node, done, children, until, on_exit, label)
        self.add_internal(node, done, f'the result of "{label}"', children.on_done)
        return join

    def add_invocation(self, node: Node, invoke: Any) -> Invocation:
        if not isinstance(invoke, Invoke) or not callable(invoke.fn):
            self.fail(f"`invoke` of {node} must be Invoke(function), Children() or a list of them.")
        label = invoke.name or function_name(invoke.fn) or "call"
        name = self.invocation_name(node, label, "Invoke")
        if not isinstance(invoke.retry, Retry):
            self.fail(f'`retry` of "{label}" in {node} must be a Retry, such as Retry(attempts=5).')
        if not (invoke.compensate is None or callable(invoke.compensate)):
            self.fail(f'`compensate` of "{label}" in {node} must be a function.')
        timeout = self.duration(node, f'the timeout of "{label}"', invoke.timeout)
        if not timeout:
            self.fail(f'the timeout of "{label}" in {node} must be more than zero.')
        what = f'the middleware of "{label}" in {node}'
        middleware = self.valid_middleware(what, *self.middleware, *listed(invoke.middleware))
        done, failed = (internal_event(kind, node.path, label) for kind in ("result", "error"))
        invocation = Invocation(name, node, done, failed, invoke, timeout, middleware, label)
        self.invocations[name] = invocation
        self.add_internal(node, done, f'the result of "{label}"', invoke.on_done)
        self.add_internal(node, failed, f'the failure of "{label}"', invoke.on_error)
        return invocation
