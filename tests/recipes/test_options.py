import subprocess
import sys

import pytest

from django_statekit import ChartError, recipes

STEP = ("pay", print, print)


@pytest.mark.parametrize(
    ("recipe", "option", "values"),
    [
        ("retry", "attempts", [0, 1.5, True, "3"]),
        ("retry", "backoff", [-1, "slow", int]),
        ("retry", "invoke", [3]),
        ("request", "invoke", ["url"]),
        ("polling", "interval", [0, float("nan")]),
        ("polling", "cap", [0.5]),
        ("polling", "max_polls", [0]),
        ("polling", "until", ["done"]),
        ("wizard", "steps", [[], "ab", ["a", "a"], [1], {"a": 1}, ["last_step"]]),
        ("saga", "steps", [[], "ab", ["pay"], [STEP, STEP], [("failed", print)], [("a", 1)]]),
        ("saga", "steps", [[("a", print, 1)], [STEP, ("compensating_pay", print)]]),
        ("auth_session", "margin", [-1]),
        ("rate_limiter", "tokens", [0, 0.5]),
        ("rate_limiter", "refill", [0, -1, "1", float("inf"), float("nan"), 1e-30]),
        ("rate_limiter", "period", [0, 1e-9]),
        ("circuit_breaker", "failures", [0]),
        ("circuit_breaker", "successes", [None]),
        ("circuit_breaker", "recovery", ["30"]),
        ("debounce", "wait", [0, 1e12]),
        ("throttle", "interval", [-1]),
        ("optimistic_update", "timeout", [None]),
    ],
)
def test_a_bad_option_is_named(recipe, option, values):
    for value in values:
        with pytest.raises(ChartError, match=rf"^{recipe}\({option}.* cannot be used\. \w"):
            getattr(recipes, recipe)(**{option: value})


def test_recipes_need_neither_django_nor_celery():
    code = "import sys, django_statekit.recipes; assert not {'django', 'celery'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
