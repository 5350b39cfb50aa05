"""Kombu's filesystem broker can read a message that is half written, which ends the worker."""

from pathlib import Path
from tempfile import TemporaryDirectory

from kombu.transport import filesystem


class Channel(filesystem.Channel):
    def _put(self, queue, payload, **kwargs):
        folder = Path(self.data_folder_in)
        with TemporaryDirectory(dir=folder.parent) as self.data_folder_out:
            super()._put(queue, payload, **kwargs)
            for message in Path(self.data_folder_out).iterdir():
                message.rename(folder / message.name)


class Transport(filesystem.Transport):
    Channel = Channel
