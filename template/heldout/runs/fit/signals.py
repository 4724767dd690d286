"""Turn SIGTERM, SIGUSR1 and Ctrl-C into a flag read between steps, and end orphaned processes."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

STOPPING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


class Interrupted(BaseException):
    """The run was told to stop, and is saved. Like KeyboardInterrupt, it is no Exception."""

    def __init__(self, number: int, run: str, rank: int = 0) -> None:
        super().__init__(number, run, rank)
        self.number, self.run, self.rank = number, run, rank

    def __str__(self) -> str:
        if self.rank:
            return ""  # one process says it for all
        name = signal.Signals(self.number).name
        return f"Stopped by {name}, and saved. Continue with: heldout resume {self.run}"


def leave_with(parent: int, grace: float = 0) -> None:
    """End this process `grace` seconds after the process `parent` has exited or been killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        time.sleep(grace)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Signals:
    """While entered, a stopping signal only sets `received` to its number."""

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def listen(self) -> None:
        """Install our handlers. Call it again once training starts, to replace Lightning's.

        Lightning's handler exits with status 0, and can hang DDP.
        """
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING:
                self._before.setdefault(number, signal.signal(number, self._note))

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = number
