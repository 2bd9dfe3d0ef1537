"""The training loop's clocks."""

import contextlib
import math
import time
from collections.abc import Iterator


class Timer:
    """Gives the speed of the updates since it was last read, and the run's whole time."""

    def __init__(self, batch_size: int, seconds: float = 0.0) -> None:
        self._batch_size, self._origin = batch_size, time.perf_counter() - seconds
        self.restart()

    def restart(self) -> None:
        self._since, self._steps = time.perf_counter(), 0

    def count_step(self) -> None:
        self._steps += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What happens within it does not count against the speed."""
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def notes(self) -> dict[str, float]:
        """Returns what a checkpoint keeps of it."""
        return {"seconds": time.perf_counter() - self._origin}

    def flush_metrics(self) -> dict[str, float]:
        """Kauldron's writer calls this."""
        rate = self._steps / (time.perf_counter() - self._since)
        self.restart()
        speeds = {"steps_per_second": rate, "images_per_second": rate * self._batch_size}
        return speeds | {"hours": self.notes()["seconds"] / 3600}


class Alarm:
    """Goes off once for each period, however many steps pass before it is answered."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self.reset()

    def reset(self) -> None:
        self._due = time.monotonic() + self._seconds

    def rings(self) -> bool:
        if time.monotonic() < self._due:
            return False
        self.reset()
        return True
