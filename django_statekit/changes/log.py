"""A machine's changes in order, and which of them a row or job has had.

Each row and job stores the ids of the changes that were known to the code that wrote it. So no
change is applied twice, and what old code writes after a migration is converted when it is read.
"""

from collections import Counter
from collections.abc import Iterable
from hashlib import sha256

from .base import CONTEXT, PAYLOAD, Change, Data, StoredJob

APPLIED = "changes"  # the key, in the data of a row or job


def applied_to(data: Data) -> set[str]:
    return set(data.get(APPLIED, "").split())


def marked(data: Data, ids: Iterable[str]) -> Data:
    rest = {key: value for key, value in data.items() if key != APPLIED}
    return rest | {APPLIED: mark} if (mark := " ".join(sorted(ids))) else rest


class ChangeLog:
    def __init__(self, changes: Iterable[Change] = ()) -> None:
        self.changes: dict[str, Change] = {}
        seen: Counter[str] = Counter()
        for change in changes:
            seen[change.identity] += 1
            digest = sha256(f"{change.identity} {seen[change.identity]}".encode()).hexdigest()
            self.changes[f"{change.scope or 's'}{digest[:6]}"] = change
        self.mark = " ".join(sorted(self.changes))

    def missing(self, data: Data) -> list[Change]:
        applied = applied_to(data)
        return [change for key, change in self.changes.items() if key not in applied]

    def would_misread(self, data: Data) -> bool:
        """Whether a row or job holds values, and a change that this log lacks has altered such."""
        unknown = {key[0] for key in applied_to(data) - self.changes.keys()}
        started_with = (
            payload is not None for _, payload, _ in data.get("invocations", {}).values()
        )
        has_payload = "payload" in data or "deferred" in data or any(started_with)
        return CONTEXT in unknown or (PAYLOAD in unknown and has_payload)

    def value(self, value: str) -> str:
        for change in self.changes.values():
            value = change.value(value)
        return value

    def row(self, value: str, data: Data) -> tuple[str, Data]:
        """A row's state and data after every change. The same objects if none alters them."""
        # Data that no step wrote, such as a fixture's, is taken to be in today's form.
        if data.get(APPLIED, "") == self.mark or not data.keys() & {"format", APPLIED}:
            return value, data
        # A state that was assigned since the last step has today's name.
        last = data.get("value", value)
        moved, converted = convert_row(self.missing(data), last, data)
        if moved == last and converted == data:
            return value, data
        return moved if value == last else value, self.marked(converted)

    def job(self, job: StoredJob) -> StoredJob:
        converted = job
        for change in self.missing(job.data):
            converted = change.job(converted)
        return job if converted == job else converted._replace(data=self.marked(converted.data))

    def cancels(self, name: str, data: Data) -> bool:
        """Whether a change that this job has not had ends it."""
        for change in self.missing(data):
            if change.cancels(name):
                return True
            name = change.work_name(name)
        return False

    def marked(self, data: Data) -> Data:
        return marked(data, applied_to(data) | self.changes.keys())


def convert_row(changes: Iterable[Change], value: str, data: Data) -> tuple[str, Data]:
    for change in changes:
        value, data = change.value(value), change.row(value, data)
    return value, data
