"""A stand-in for a broker's port, which passes traffic on until it is told to fail."""

import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, broker_url):
        url = urlsplit(broker_url)
        self.broker = (url.hostname, url.port or 5672)
        self.listener = socket.create_server(("127.0.0.1", 0))
        login, at, _ = url.netloc.rpartition("@")
        address = f"{login}{at}127.0.0.1:{self.listener.getsockname()[1]}"
        self.url = url._replace(netloc=address).geturl()
        self.peers = {}
        self.connections = 0
        self.silent = self.closed = False
        self.lock = threading.Lock()
        self.thread = threading.Thread(target=self.serve)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *exception):
        self.closed = True
        self.thread.join()
        self.listener.close()
        self.cut()

    def serve(self):
        while not self.closed:
            with suppress(OSError, ValueError):
                watched = [self.listener, *([] if self.silent else list(self.peers))]
                for ready in select.select(watched, [], [], 0.02)[0]:
                    with self.lock:
                        self.accept() if ready is self.listener else self.forward(ready)

    def accept(self):
        client, broker = self.listener.accept()[0], socket.create_connection(self.broker)
        self.peers |= {client: broker, broker: client}
        self.connections += 1

    def forward(self, source):
        if self.silent or source not in self.peers:
            return
        with suppress(OSError):
            if data := source.recv(65536):
                return self.peers[source].sendall(data)
        for end in (source, self.peers[source]):
            del self.peers[end]
            end.close()

    def cut(self):
        """End every connection, as a broker that restarts does."""
        with self.lock:
            while self.peers:
                end = self.peers.popitem()[0]
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
                end.close()
