"""What one migration operation does to stored data, without using the chart."""

from dataclasses import astuple, dataclass
from typing import Any, ClassVar, NamedTuple

from .outline import Outline

Data = dict[str, Any]

# Code that lacks a change of one of these kinds would misread what it has converted.
CONTEXT, PAYLOAD = "c", "p"


class StoredJob(NamedTuple):
    kind: str
    name: str
    data: Data


@dataclass(frozen=True)
class Change:
    """Each method returns its argument as it is after the change, and never edits it."""

    is_repeatable: ClassVar[bool] = True  # whether applying it twice does no harm

    @property
    def identity(self) -> str:
        """Rows store a digest of this, so no subclass or field may be renamed or reordered."""
        return ascii((type(self).__name__, *astuple(self)))

    @property
    def scope(self) -> str:
        """CONTEXT, PAYLOAD or nothing."""
        return ""

    @property
    def state_to_fit(self) -> str | None:
        """The state whose rows need today's chart afterwards."""
        return None

    def reverse(self) -> "Change":
        return Change()

    def affects(self, value: str) -> bool:
        """Whether a row with this in its state column may need converting."""
        return False

    def cancels(self, job_name: str) -> bool:
        return False

    def outline(self, outline: Outline) -> Outline:
        return outline

    def path(self, path: str) -> str:
        return path

    def value(self, value: str) -> str:
        return value

    def work_name(self, name: str) -> str:
        return name

    def row(self, value: str, data: Data) -> Data:
        """`value` is the row's state before the change."""
        return data

    def job(self, job: StoredJob) -> StoredJob:
        if job.kind in ("output", "message", "notice", "event"):
            return job
        return job._replace(name=self.work_name(job.name))
