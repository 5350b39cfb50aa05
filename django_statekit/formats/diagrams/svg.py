"""Lays a diagram out with Graphviz."""

import os
import re
import shutil
import subprocess
import sys
from functools import lru_cache
from importlib.util import find_spec

from django_statekit.charts.errors import ChartError

from .dot import Dot

MAX_STATES = 300
MAX_ARROWS = 400
MAX_SECONDS = 20

# Graphviz keeps global state, cannot be interrupted and crashes on some graphs, so each layout
# gets a process of its own.
_PROGRAM = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format="svg", prog="dot"))
"""

# Graphviz's own ids would show as tooltips, and clash between two diagrams on one page.
_CLUTTER = re.compile(r'<!--.*?-->\n?|<title>.*?</title>\n?|(?<=<g) id="[^"]*"', re.DOTALL)


def to_svg(dot: Dot) -> str:
    """An `<svg>` element that can be put into a page or saved as a file."""
    if find_spec("pygraphviz") is None:
        raise ImportError('SVG diagrams need pygraphviz: pip install "django-statekit[diagrams]".')
    states, arrows = len(dot.chart.nodes) - 1, len(dot.captions.arrows)
    if states > MAX_STATES or arrows > MAX_ARROWS:
        size = f"{states:,} states and {arrows:,} arrows"
        outcome, problem = "", f"it has {size}, and the limits are {MAX_STATES} and {MAX_ARROWS}"
    else:
        outcome, problem = _lay_out(dot.text())
    if problem:
        raise ChartError(
            f'Machine "{dot.chart.name}" cannot be drawn as SVG: {problem}. Use to_dot() or '
            "to_mermaid()."
        )
    return outcome


@lru_cache(maxsize=64)
def _lay_out(text: str) -> tuple[str, str]:
    """The SVG, or what went wrong. A failure is cached too, so a page does not wait twice."""
    # Under uWSGI and mod_wsgi, sys.executable is the server.
    python = shutil.which("python3", path=os.path.join(sys.exec_prefix, "bin")) or sys.executable
    try:
        done = subprocess.run(
            [python, "-P", "-c", _PROGRAM],
            input=text.encode(),
            capture_output=True,
            timeout=MAX_SECONDS,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
    except subprocess.TimeoutExpired:
        return "", f"Graphviz did not finish within {MAX_SECONDS} seconds"
    _, opening, rest = done.stdout.decode().partition("<svg")
    if done.returncode or not opening:
        said = done.stderr.decode(errors="replace").strip()[-200:]
        return "", f"Graphviz failed ({said or f'exit status {done.returncode}'})"
    return _CLUTTER.sub("", f'{opening} class="statekit-diagram"{rest}'), ""
