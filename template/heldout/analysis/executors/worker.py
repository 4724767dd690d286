"""A process that trains one job after another, and the handle by which the pool drives it."""

import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
import torch
import wandb  # noqa: F401  (every run needs it, and forked workers inherit it)
from threadpoolctl import threadpool_limits

from heldout.analysis.executors.base import POLL_SECONDS
from heldout.analysis.executors.jobs import Outcome, perform
from heldout.data.prepare import DataCache
from heldout.runs import tracking
from heldout.runs.fit.signals import Interrupted, leave_with

GRACE_SECONDS = 60  # for a worker to save its run and leave


class Worker:
    """A process started with these environment `variables`. Only a fork inherits the `cache`."""

    def __init__(self, variables: Mapping[str, str], cache: DataCache) -> None:
        self._is_fork = can_fork()
        context: Any = multiprocessing.get_context("fork" if self._is_fork else "spawn")
        self.pipe, theirs = context.Pipe()
        inherited = cache if self._is_fork else DataCache()
        self._process = context.Process(target=_serve, args=(theirs, inherited))
        # A spawned process first imports the user's script, which may start CUDA. So the variable
        # that names its GPUs must be there from the beginning.
        with _environment(variables):
            self._process.start()
        theirs.close()
        self.is_busy = False

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def give(self, pickled_job: bytes, rank: int) -> None:
        self.is_busy = True
        with suppress(OSError):  # it has died, which `answer` will report
            self.pipe.send((pickled_job, rank))

    def answer(self) -> Outcome | None:
        """The outcome of its job, once it has one. Raises `Interrupted` after a signal."""
        if self.is_alive and not self.pipe.poll():
            return None
        self.is_busy = False
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                answer = cloudpickle.loads(self.pipe.recv_bytes())
                if isinstance(answer, Interrupted):
                    raise answer
                return answer
        return Outcome(None, error=self._cause_of_death())

    def stop(self, saving: bool = True) -> None:
        """Tell it to exit. A run in training is saved first, or with `saving=False` is killed."""
        if self.is_busy and saving:
            self._process.terminate()
        elif self.is_busy:
            self._process.kill()
        with suppress(OSError):
            self.pipe.send(None)

    def join(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        with suppress(EOFError, OSError):
            while self.is_alive and time.monotonic() < deadline:
                if self.pipe.poll(POLL_SECONDS):
                    self.pipe.recv_bytes()  # it cannot leave while a long answer is unread
        self._process.join(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def _cause_of_death(self) -> str:
        self._process.join(GRACE_SECONDS)
        status = self._process.exitcode
        if status == -getattr(signal, "SIGKILL", 9):
            return "its process was killed, perhaps for want of memory.\n  Try fewer --workers."
        cause = f"its process ended with status {status}.\n  Its last words, if any, are above."
        if not self._is_fork:
            cause += ' A script that starts a study needs `if __name__ == "__main__":`.'
        return cause


def can_fork() -> bool:
    """Whether a fork is safe. Neither CUDA, which any import may start, nor macOS survives one."""
    return sys.platform == "linux" and not torch.cuda.device_count()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _serve(pipe: Any, cache: DataCache) -> None:
    """The worker's main loop: perform each job from the pipe, and send its outcome back."""
    try:
        _prepare_process()
        for pickled_job, rank in iter(pipe.recv, None):
            outcome = perform(cloudpickle.loads(pickled_job), cache, measuring=rank == 0)
            pipe.send_bytes(cloudpickle.dumps(outcome))
    except Interrupted as stop:
        pipe.send_bytes(cloudpickle.dumps(stop))
    except EOFError:
        pass  # the pool has gone


def _prepare_process() -> None:
    gc.freeze()  # else each collection walks, and so copies, all that was inherited
    for name in ("SIGINT", "SIGUSR2"):  # Ctrl-C, and SLURM's time limit: the parent passes them on
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _leave)
    os.environ.pop("SLURM_NTASKS", None)  # or Lightning takes each run for the whole SLURM job
    tracking.detach()
    multiprocessing.set_start_method(None, force=True)  # a DataLoader's workers get the usual one
    os.dup2(2, 1)  # standard output is the study's
    torch.set_num_threads(1)
    threadpool_limits(1)  # OpenMP also hangs in a fork, if the parent has used more
    leave_with(os.getppid())  # an orphan would keep its run's folder locked


def _leave(number: int, frame: object) -> None:
    """Handle SIGTERM between runs. A run that is training has its own handler, which saves it."""
    raise Interrupted(number, "")
