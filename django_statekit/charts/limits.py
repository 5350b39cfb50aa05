"""Bounds on charts and values, set well above real use."""

CHART_DEPTH = 64
CHART_STATES = 50_000
NAME_LENGTH = 200
VALUE_DEPTH = 24  # MariaDB refuses JSON that is 32 deep, and the tables add a few levels
INTEGER_DIGITS = 4300  # Python refuses to write a longer one as text or JSON
PAYLOAD_SIZE = 256 * 1024
CONTEXT_SIZE = 1024 * 1024
DEFERRED_EVENTS = 100
DEFERRED_SIZE = 4 * 1024 * 1024  # all together, since each step rewrites them
STEPS_PER_EVENT = 1000
SENDS_PER_EVENT = 100_000
