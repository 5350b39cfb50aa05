"""`Machine`: a compiled chart, with the ways to store, import, export and draw it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .charts import storage
from .charts.definition import Children, Delay, Event, Invoke
from .charts.machine import BaseMachine
from .charts.nodes import Finding
from .charts.snapshot import Snapshot
from .formats.diagrams.captions import active_paths
from .formats.diagrams.dot import Dot
from .formats.diagrams.mermaid import to_mermaid
from .formats.diagrams.svg import to_svg
from .formats.lint import lint
from .formats.table import Row, table_states
from .formats.xstate.implementations import Provided
from .formats.xstate.reader import Reader
from .formats.xstate.source import Source, load
from .formats.xstate.writer import Writer
from .middleware import Call, Middleware


class Machine(BaseMachine):
    """A statechart. It takes the options of `State` for its root, or of `Parallel` if told to."""

    @classmethod
    def from_xstate(
        cls,
        config: Source,
        actions: Mapping[str, Callable[..., object]] | None = None,
        guards: Mapping[str, Callable[..., object]] | None = None,
        services: Mapping[str, Callable[[Call], Any] | Invoke | Children] | None = None,
        delays: Mapping[str, Delay] | None = None,
        *,
        strict: bool = True,
        version: int | None = None,
        name: str | None = None,
        context: Any = None,
        events: Mapping[Any, Event] | None = None,
        middleware: Sequence[Middleware] = (),
    ) -> Machine:
        """Read an XState 4 or 5 config: a dict, JSON text or the path of a file."""
        kinds = {"actions": actions, "guards": guards, "services": services, "delays": delays}
        given: Provided = {kind: {} if found is None else found for kind, found in kinds.items()}
        reader = Reader(load(config), name, given, strict, version)
        machine = cls(
            reader.tree.name,
            context=reader.context() if context is None else context,
            events=events,
            middleware=middleware,
            imported=True,
            **reader.root_options(),
        )
        machine.chart.tolerated += reader.tolerated
        return machine

    @classmethod
    def from_table(cls, name: str, initial: str, rows: Iterable[Row], **options: Any) -> Machine:
        """A flat machine from (event, sources, target) rows. `options` are those of `Machine`."""
        return cls(name, initial=initial, states=table_states(name, initial, rows), **options)

    def dump(self, snapshot: Snapshot) -> dict[str, Any]:
        """A snapshot as JSON values."""
        return storage.dump(snapshot)

    def load(self, stored: Mapping[str, Any]) -> Snapshot:
        """Read what `dump` made, or raise `Stranded` if the chart has changed too much since."""
        return storage.load(self, stored["value"], stored)

    def to_xstate(self) -> dict[str, Any]:
        """An XState 5 config, made of JSON values. Functions appear by name."""
        return Writer(self.chart, self.context_codec.load(None)).config

    def xstate_options(self) -> dict[str, Any]:
        """What JSON cannot hold, as the keyword arguments that read `to_xstate()` back."""
        implementations = Writer(self.chart, None).implementations()
        declared = {"context": self.declared_context, "events": self.events}
        return {**implementations, **declared, "version": 5}

    def lint(self) -> list[Finding]:
        """What the chart can run with, but probably does not mean."""
        return lint(self.chart, self.declared_events)

    def to_mermaid(self, active: str | Snapshot | None = None) -> str:
        return to_mermaid(self.chart, active_paths(active))

    def to_dot(
        self, active: str | Snapshot | None = None, notes: Mapping[str, str] | None = None
    ) -> str:
        """`notes` adds a line of text to states, by path."""
        return Dot(self.chart, active_paths(active), notes or {}).text()

    def to_svg(
        self, active: str | Snapshot | None = None, notes: Mapping[str, str] | None = None
    ) -> str:
        """Raises `ImportError` without pygraphviz, and `ChartError` if the chart is too large."""
        return to_svg(Dot(self.chart, active_paths(active), notes or {}))
