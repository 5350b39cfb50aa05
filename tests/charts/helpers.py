from django_statekit import Machine


def chart(states, **options):
    """A machine that starts in its first state."""
    if not options.get("parallel"):
        options["initial"] = next(iter(states))
    return Machine("m", states=states, **options)


def after(machine, *events):
    snapshot = machine.start().snapshot
    for event in events:
        snapshot = machine.transition(snapshot, event).snapshot
    return snapshot


def note(log, text):
    return lambda step: log.append(text)


def count(step):
    step.context["n"] += 1


def explode(*arguments):
    raise ZeroDivisionError(" ".join(["private", "text"]))


def failures(executor):
    return [(failure.kind, type(failure.error)) for failure in executor.failures]
