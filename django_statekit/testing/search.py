"""Choosing what happens next in a run, and making a run that failed shorter. No database here."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from random import Random
from typing import NamedTuple, Protocol

_PATIENCE = 3  # choices in a row with nothing new, after which a short run ends
_LONG_RUN_EVERY = 4
_ENDING_WEIGHT = 0.05
_USUAL_WEIGHT = 4


class Move(NamedTuple):
    """Something that can happen. It holds no key or time, so it means the same in every run."""

    kind: str
    name: str = ""
    row: str = ""
    variant: tuple[int, ...] = ()  # which payload and actor


class Situation(NamedTuple):
    """Where a run is, in more and more detail. What is new in less detail is tried first."""

    states: Hashable  # the row's own
    outline: Hashable  # also what is in hand
    detail: Hashable  # also its relatives' states, attempts and earlier visits
    is_finished: bool


class _Route(NamedTuple):
    """A way to a move that has not been tried. Most faults need few troubled calls."""

    troubles: int
    length: int
    moves: tuple[Move, ...]
    in_states: Hashable
    in_outline: Hashable


class Chooser(Protocol):
    def choose(self, now: Situation, moves: Sequence[Move], usual: Move | None) -> Move | None:
        """None for `usual` or, where nothing is usual, to end the run."""


class Script:
    """Plays the given moves, leaving out those that have become impossible."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self.left = list(moves)

    def choose(self, now: Situation, moves: Sequence[Move], usual: Move | None) -> Move | None:
        while self.left:
            if self.left[0] in moves:
                return self.left.pop(0)
            if usual:
                break
            del self.left[0]
        return None


class Search:
    """Starts each run with the shortest known way to a move that has not been tried there.

    Blind choice seldom gets deep into a chart in which most states have a way out.
    """

    def __init__(self, seed: int) -> None:
        self._random = Random(seed)
        self._tried: set[tuple[Hashable, Move]] = set()
        self._tried_in_states: set[Hashable] = set()
        self._tried_in_outline: Counter[Hashable] = Counter()
        self._untried: dict[tuple[Hashable, Move], _Route] = {}
        self._endings: set[Hashable] = set()
        self._runs = 0

    def start_run(self) -> None:
        self._runs += 1
        self._path: tuple[Move, ...] = ()
        self._last: Hashable = None
        self._stale = self._troubles = 0
        self._is_long = not self._untried or self._runs % _LONG_RUN_EVERY == 0
        self._script = Script(())
        if self._untried:
            self._script = Script(self._untried.pop(min(self._untried, key=self._rank)).moves)

    def _rank(self, key: tuple[Hashable, Move]) -> tuple[int, ...]:
        route = self._untried[key]
        is_known = route.in_states in self._tried_in_states
        return is_known, self._tried_in_outline[route.in_outline], route.troubles, route.length

    def choose(self, now: Situation, moves: Sequence[Move], usual: Move | None) -> Move | None:
        if now.is_finished and self._last:
            self._endings.add(self._last)
        for move in moves:
            key, path = (now.detail, move), (*self._path, move)
            troubles = self._troubles + (usual not in (None, move))
            route = _Route(troubles, len(path), path, _key(now.states, move), _outline(now, move))
            if key not in self._tried and route[:2] <= self._untried.get(key, route)[:2]:
                self._untried[key] = route
        chosen = self._script.choose(now, moves, usual)
        if chosen is None:
            chosen = usual if self._script.left else self._walk(now, moves, usual)
        if chosen:
            self._path += (chosen,)
            self._troubles += usual not in (None, chosen)
            self._tried.add((now.detail, chosen))
            self._tried_in_states.add(_key(now.states, chosen))
            self._untried.pop((now.detail, chosen), None)
            if not self._script.left:
                self._tried_in_outline[_outline(now, chosen)] += 1
        self._last = chosen and not now.is_finished and _outline(now, chosen)
        return chosen

    def _walk(self, now: Situation, moves: Sequence[Move], usual: Move | None) -> Move | None:
        if usual and not self._is_long:
            return usual
        new = [move for move in moves if not self._tried_in_outline[_outline(now, move)]]
        self._stale = 0 if new else self._stale + 1
        if not moves or (self._stale > _PATIENCE and not self._is_long):
            return None

        def weight(move: Move) -> float:
            if _outline(now, move) in self._endings:
                return _ENDING_WEIGHT
            is_new_here = (now.detail, move) not in self._tried
            return (_USUAL_WEIGHT if move == usual else 1) + is_new_here

        return self._random.choices(new or moves, list(map(weight, new or moves)))[0]


def _outline(now: Situation, move: Move) -> Hashable:
    return _key(now.outline, move)


def _key(place: Hashable, move: Move) -> Hashable:
    """A move counts as the same for every relative of one model."""
    return place, move._replace(row=move.row.rstrip("0123456789"))


def shrink(moves: Sequence[Move], still_fails: Callable[[list[Move]], bool]) -> None:
    """Cut stretches out while the failure stays. A detour goes only if all of it goes at once."""
    kept, before = list(moves), None
    while kept != before:
        before = kept
        for size in (16, 8, 6, 5, 4, 3, 2, 1):
            start = len(kept) - size
            while start >= 0:
                if still_fails(shorter := kept[:start] + kept[start + size :]):
                    kept = shorter
                start = min(start - 1, len(kept) - size)
