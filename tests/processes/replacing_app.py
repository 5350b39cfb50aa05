"""A project that replaces its whole schedule at the last moment."""

from .app import app


@app.on_after_finalize.connect
def set_schedule(sender, **kwargs):
    sender.conf.beat_schedule = {}
