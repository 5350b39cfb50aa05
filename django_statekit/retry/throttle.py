"""A retry budget shared by many calls."""

import threading


class Throttle:
    """A token bucket: a retry spends one token, and a success earns `per_success`.

    While most calls fail the bucket stays empty, so retries add no load to a struggling service.
    First attempts are never held back. The bucket belongs to one process.
    """

    def __init__(self, tokens: float = 10, per_success: float = 0.1) -> None:
        if not (tokens >= 1 and per_success > 0):
            raise ValueError(
                f"Throttle(tokens={tokens!r}, per_success={per_success!r}) would stop retries "
                "for good. Give at least 1 token, and more than 0 per success."
            )
        self._capacity = self._tokens = tokens
        self._per_success = per_success
        self._lock = threading.Lock()

    @property
    def tokens(self) -> float:
        return self._tokens

    def spend(self) -> bool:
        """Take a token for one retry, if there is one."""
        with self._lock:
            if self._tokens < 1:
                return False
            self._tokens -= 1
            return True

    def earn(self) -> None:
        with self._lock:
            # Rounded, or ten times 0.1 would fall just short of a token.
            self._tokens = min(round(self._tokens + self._per_success, 9), self._capacity)
