"""What happened outside the database, as lines of JSON that every process appends to."""

import json
import os


def write(kind, *, file=None, **facts):
    # One write to a file opened for appending: lines never mix, and no lock outlives a kill.
    with open(file or os.environ["FAULTS_LEDGER"], "ab", buffering=0) as lines:
        lines.write(json.dumps({"kind": kind, **facts}).encode() + b"\n")


def read(path):
    with open(path) as file:
        return [json.loads(line) for line in file if line.endswith("\n")]
