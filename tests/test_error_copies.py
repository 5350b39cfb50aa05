import traceback

import pytest

from django_statekit.error_reports import without_data

PRIVATE = "card-4242".upper()


class Refused(Exception):
    def __init__(self, *, card):
        self.card = card

    def __str__(self):
        return self.card


def caught(function):
    with pytest.raises(BaseException) as raised:  # noqa: PT011
        function(PRIVATE)
    return raised.value


def plain(card):
    raise Refused(card=card)


def while_handling(card):
    try:
        plain(card)
    except Refused:
        int(card)


def from_none(card):
    try:
        plain(card)
    except Refused:
        raise SystemExit(card) from None


def grouped(card):
    raise ExceptionGroup(card, [caught(plain), caught(while_handling)])


def circular(card):
    first, second = caught(plain), caught(from_none)
    first.__cause__ = second
    raise second from first


def outline(error):
    """The lines of a report that name a place, a type or how errors are related."""
    lines = [line.strip(" |+") for line in "".join(traceback.format_exception(error)).splitlines()]
    return [line.partition(": ")[0] for line in lines if line.strip("^~")]


@pytest.mark.parametrize("function", [plain, while_handling, from_none, grouped, circular])
def test_a_copy_has_the_same_outline_and_no_data(function):
    error = caught(function)
    copy = without_data(error)
    assert outline(copy) == outline(error)
    report = traceback.TracebackException.from_exception(copy, capture_locals=True)
    assert PRIVATE not in "".join(report.format())
    assert [frame.f_back for frame, _ in traceback.walk_tb(copy.__traceback__)][-1] is None


def test_an_endless_chain_of_causes_is_cut():
    error = None
    for _ in range(5000):
        error, cause = ValueError(PRIVATE), error
        error.__cause__ = cause
    assert "".join(traceback.format_exception(without_data(error))).count("ValueError") == 50
