"""Changes to contexts, and to the events and payloads that wait in rows and jobs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from django_statekit.charts import limits
from django_statekit.charts.values import decode, encode

from .base import CONTEXT, PAYLOAD, Change, Data, StoredJob
from .field_types import EACH
from .outline import Outline
from .paths import is_within, rekeyed


def holders(value: Any, path: str) -> Iterator[dict[Any, Any]]:
    """The dicts that have the last key of a dotted path, which passes through lists."""
    if isinstance(value, list):
        for item in value:
            yield from holders(item, path)
    elif isinstance(value, dict):
        first, _, rest = path.partition(".")
        if path in value:
            yield value
        elif rest:
            for inner in value.values() if first == EACH else [value.get(first)]:
                yield from holders(inner, rest)


def _pop(holder: dict[Any, Any], path: str) -> Any:
    # A key of a dict context may itself hold a dot.
    return holder.pop(path if path in holder else path.rpartition(".")[2])


def _in_events(data: Data, convert: Callable[[Data], Data]) -> Data:
    """A row holds its deferred events, and the event that started each of its calls."""

    def started(event: str, payload: Any, given: Any) -> list[Any]:
        if payload is None:
            return [event, payload, given]
        converted = convert({"event": event, "payload": payload})
        return [converted["event"], converted["payload"], given]

    if calls := data.get("invocations"):
        data = data | {"invocations": {name: started(*call) for name, call in calls.items()}}
    return data | {"deferred": list(map(convert, data["deferred"]))} if "deferred" in data else data


@dataclass(frozen=True)
class _ValueChange(Change):
    event: str | None  # whose payload changes, or None for the context

    def convert(self, value: Any) -> Any:
        """`value` is decoded, and may be edited."""
        raise NotImplementedError

    @property
    def scope(self) -> str:
        return CONTEXT if self.event is None else PAYLOAD

    def affects(self, value: str) -> bool:
        return self.event is None

    def row(self, value: str, data: Data) -> Data:
        return _in_events(data, self._in_payload) if self.event else self._in_context(data)

    def job(self, job: StoredJob) -> StoredJob:
        if self.event is None:
            return job._replace(data=self._in_context(job.data))
        return job if job.kind == "output" else job._replace(data=self._in_payload(job.data))

    def _in_payload(self, data: Data) -> Data:
        if data.get("event") != self.event:
            return data
        return data | {"payload": self._stored(data["payload"], "The payload", limits.PAYLOAD_SIZE)}

    def _in_context(self, data: Data) -> Data:
        if not data.get("context"):
            return data
        return data | {"context": self._stored(data["context"], "The context", limits.CONTEXT_SIZE)}

    def _stored(self, stored: Any, what: str, limit: int) -> Any:
        return encode(self.convert(decode(stored)), what, limit)


@dataclass(frozen=True)
class RenameKey(_ValueChange):
    old: str
    new: str

    def reverse(self) -> Change:
        return RenameKey(self.event, self.new, self.old)

    def convert(self, value: Any) -> Any:
        for holder in list(holders(value, self.old)):
            new = self.new if self.old in holder and holder is value else self.new.split(".")[-1]
            holder[new] = _pop(holder, self.old)
        return value

    def outline(self, outline: Outline) -> Outline:
        def rename(path: str) -> str:
            return self.new + path.removeprefix(self.old) if is_within(path, self.old) else path

        return outline.with_fields(self.event, rekeyed(outline.fields(self.event), rename))


@dataclass(frozen=True)
class RemoveKey(_ValueChange):
    name: str

    def convert(self, value: Any) -> Any:
        for holder in list(holders(value, self.name)):
            _pop(holder, self.name)
        return value

    def outline(self, outline: Outline) -> Outline:
        fields = outline.fields(self.event)
        kept = {path: fields[path] for path in fields if not is_within(path, self.name)}
        return outline.with_fields(self.event, kept)


@dataclass(frozen=True)
class Convert(_ValueChange):
    forwards: Callable[[Any], Any]
    backwards: Callable[[Any], Any] | None

    is_repeatable = False

    @property
    def identity(self) -> str:
        # Not the function's name, which squashing may change.
        return ascii(("Convert", self.event))

    def reverse(self) -> Change:
        return Convert(self.event, self.backwards, self.forwards) if self.backwards else Change()

    def convert(self, value: Any) -> Any:
        converted = self.forwards(value)
        converted = value if converted is None else converted
        if self.event is None and not isinstance(converted, dict):
            raise TypeError(
                f"The function of a ChangeContext returned a {type(converted).__name__}. Return "
                "the new dict, or edit the given one."
            )
        return converted


@dataclass(frozen=True)
class MoveEvent(Change):
    old: str
    new: str

    @property
    def scope(self) -> str:
        return PAYLOAD

    def reverse(self) -> Change:
        return MoveEvent(self.new, self.old)

    def outline(self, outline: Outline) -> Outline:
        payloads = rekeyed(outline.payloads, lambda event: self.new if event == self.old else event)
        return replace(outline, payloads=payloads)

    def row(self, value: str, data: Data) -> Data:
        return _in_events(data, self._renamed)

    def job(self, job: StoredJob) -> StoredJob:
        if job.kind == "output":
            return job
        data = self._renamed(job.data)
        return StoredJob(job.kind, data["event"] if job.kind == "event" else job.name, data)

    def _renamed(self, data: Data) -> Data:
        return data | {"event": self.new} if data.get("event") == self.old else data
