"""The same calls as procrastinate tasks. Unlike statekit's, their results change no row."""

import asyncio
import time

from django.conf import settings
from procrastinate import App, PsycopgConnector

_server = settings.URLS["postgresql"].rpartition("/")[0]
app = App(connector=PsycopgConnector(conninfo=f"{_server}/{settings.RUN}"))


@app.task(name="work")
async def work():
    pass


@app.task(name="await")
async def wait_async():
    await asyncio.sleep(0.2)


@app.task(name="sleep")
def wait_sync():
    time.sleep(0.2)


@app.task(name="dawdle")
def dawdle():
    time.sleep(3)
