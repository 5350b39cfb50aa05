"""Keys are stored hashed: they can be long or private, and MySQL compares text loosely."""

from hashlib import sha256


def digest(*parts: str) -> str:
    return sha256(ascii(parts).encode()).hexdigest()
