"""XState's names for the events that a machine makes itself, and the library's."""

from django_statekit.charts.nodes import INTERNAL

RESERVED = "xstate."

# Each kind of internal event, with its prefix in XState 5 and then in XState 4.
PREFIXES = {
    "done": ("xstate.done.state", "done.state"),
    "result": ("xstate.done.actor", "done.invoke"),
    "error": ("xstate.error.actor", "error.platform"),
    "after": ("xstate.after",),
}

# Narrowest first, which is the order in which XState tries them.
WILDCARDS = {
    **{
        f"{prefix}.*": (f"{INTERNAL}{kind}.*",)
        for kind, prefixes in PREFIXES.items()
        for prefix in prefixes
    },
    "xstate.done.*": (f"{INTERNAL}done.*", f"{INTERNAL}result.*"),
    "xstate.error.*": (f"{INTERNAL}error.*",),
    "xstate.*": (f"{INTERNAL}*",),
}
