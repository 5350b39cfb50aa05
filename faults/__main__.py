"""Run the shop under faults, then check it. Exits with 1 if the checker finds a violation."""

import argparse
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from . import checker, ledger, sabotage
from .run import Run
from .servers import BROKERS, DATABASES


def arguments():
    parser = argparse.ArgumentParser(prog="python -m faults", description=__doc__)
    parser.add_argument("--database", choices=DATABASES, default="postgresql")
    parser.add_argument("--broker", choices=BROKERS, default="redis")
    parser.add_argument("--short", action="store_true", help="300 orders instead of 2,000")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--without", choices=sabotage.REMOVE, help="remove a safeguard")
    parser.add_argument("--keep", action="store_true", help="keep the folder of logs and data")
    return parser.parse_args()


def main():
    options, started = arguments(), time.monotonic()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # so that the servers are stopped
    with ExitStack() as stack:
        if options.keep:
            print("Logs are in", name := tempfile.mkdtemp(prefix="statekit-faults-"))
        else:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix="statekit-faults-"))
        folder = Path(name)
        database = stack.enter_context(DATABASES[options.database](folder))
        broker = stack.enter_context(BROKERS[options.broker](folder))
        with ExitStack() as shop:
            run = Run(
                shop,
                folder,
                database,
                broker,
                seed=options.seed,
                orders=300 if options.short else 2000,
                without=options.without,
            )
            run.go()
        evidence = checker.Evidence(database.query, ledger.read(run.ledger))

    seconds = round(time.monotonic() - started)
    print()
    for name, figure in {**run.faults, **checker.figures(evidence), "seconds": seconds}.items():
        print(f"{figure:7,}  {name}")
    print()
    violations = checker.check(evidence)
    for rule, found in violations.items():
        print(f"{rule}: {len(found)} violations" if found else f"{rule}: ok")
        for violation in found[:3]:
            print(f"    {violation}")
    return 1 if any(violations.values()) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FileNotFoundError as missing:
        print(missing, file=sys.stderr)
        sys.exit(2)
