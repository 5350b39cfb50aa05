import threading

import pytest
from django.db import connections


@pytest.fixture
def together(transactional_db):
    """Runs each function in a thread with a connection of its own, and returns their results."""

    def together(*functions):
        results, errors = [None] * len(functions), []
        gate = threading.Barrier(len(functions))

        def run(number, function):
            try:
                gate.wait()
                results[number] = function()
            except Exception as error:
                errors.append(error)
            finally:
                connections.close_all()

        threads = [threading.Thread(target=run, args=pair) for pair in enumerate(functions)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert errors == []
        return results

    return together
