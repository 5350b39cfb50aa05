"""The transition signals are sent by the row's class, with `instance`, `field`, `entry`,
`event`, `source` and `target`. Creating or adopting a row is no transition, nor is a compensation,
nor deferring or dropping an event.
"""

from django.db.models.signals import ModelSignal

pre_transition = ModelSignal(use_caching=True)
"""Sent under the lock, after the actions and before the write. Raising undoes the step."""

post_transition = ModelSignal(use_caching=True)
"""Sent after the commit. A crash can lose it, so work that must happen belongs in an output."""

entry_recorded = ModelSignal(use_caching=True)
"""For sockets: an entry that is no transition. Sent with `instance`, `field` and `entry`."""
