"""Random XState configs in the vocabulary of the conformance cases."""

from itertools import count

EVENTS = ["A", "B", "C", "a", "a.x", "a.x.y"]
KEYS = [*EVENTS, "A", "B", "a.*", "a.x.*", "*"]


def random_chart(rng, corners=False):
    """With `corners`, it also has what XState and SCXML leave open or disagree on."""
    states = {}
    numbers = count(1)

    def grow(path, kind):
        name = ".".join(path) or "root"
        state = states[path] = {"entry": [f"log:+{name}"], "exit": [f"log:-{name}"]}
        if kind in ("parallel", "final"):
            state["type"] = kind
        if kind in ("atomic", "final"):
            return state
        children = state["states"] = {}
        for key in rng.sample("pqrst", rng.randint(2, 3)):
            kinds = ["atomic"] * 3 + ["compound", "compound", "parallel"] * (len(path) < 3)
            if children and (kind == "compound" or corners) and rng.random() < 0.4 + len(path) / 2:
                kinds += ["final"] * (2 if path else 1)
            children[key] = grow((*path, key), rng.choice(kinds))
        ordinary = list(children)
        if kind == "compound":
            state["initial"] = ordinary[0]
        if path and rng.random() < 0.4:
            history = {"type": "history", "history": rng.choice(["shallow", "deep"])}
            if kind == "compound" and rng.random() < 0.4:
                history["target"] = rng.choice(ordinary)
            children["h"] = states[(*path, "h")] = history
        return state

    def targets(source):
        def allowed(path):
            if path and path[-1] == "h":
                return corners or source[: len(path) - 1] != path[:-1]
            return corners or path

        first = rng.choice(list(filter(allowed, states)))
        chosen = [first]
        forks = [n for n in range(len(first)) if states[first[:n]].get("type") == "parallel"]
        if forks and "h" not in first and rng.random() < 0.3:
            n = rng.choice(forks)
            beside = [p for p in states if p[:n] == first[:n] and p[n:] and p[n] != first[n]]
            chosen.append(rng.choice([path for path in beside if "h" not in path]))
        return ["#" + ".".join(("m", *path)) for path in chosen]

    def transition(source, bounded=False):
        made = {"actions": [f"log:t{next(numbers)}"]}
        if rng.random() < 0.85:
            made["target"] = targets(source)
            made["reenter"] = rng.random() < 0.25
        if bounded or rng.random() < 0.15:
            # Counting up to a limit keeps the chart from looping for ever.
            made["guard"] = f"lt:y:{rng.randint(1, 9)}"
            made["actions"].append("inc:y")
            if rng.random() < 0.5:
                made["actions"].append(f"raise:{rng.choice(EVENTS)}")
        elif rng.random() < 0.35:
            other = rng.choice([path for path in states if path and "h" not in path])
            made["guard"] = rng.choice(["even:x", "never", f"in:{'.'.join(other)}"])
        if rng.random() < 0.3:
            made["actions"].append("inc:x")
        return made

    root = grow((), rng.choice(["compound", "compound", "parallel"]))
    for path, state in states.items():
        if state.get("type") in ("history", "final"):
            continue
        state["on"] = {
            key: [transition(path, key == "*") for _ in range(rng.randint(1, 2))]
            for key in rng.sample(KEYS, rng.randint(0, 3))
        }
        if rng.random() < 0.15:
            state["always"] = [transition(path, bounded=True)]
        if rng.random() < 0.25:
            state["after"] = {str(rng.randint(100, 999)): [transition(path)]}
        if path and "states" in state and rng.random() < 0.6:
            state["onDone"] = [transition(path, bounded=True)]
    return {"id": "m", "context": {"x": 0, "y": 0}, **root}


def random_steps(rng, length=15):
    return [
        {"advance": rng.randint(1, 900)} if rng.random() < 0.25 else {"send": rng.choice(EVENTS)}
        for _ in range(length)
    ]
