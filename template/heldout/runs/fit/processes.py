"""The processes of one job: they stop together, fail together, and can each work alone."""

import atexit
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from heldout.errors import UserError
from heldout.runs.fit.signals import Interrupted, Signals, leave_with

POLL_SECONDS, POLL_STEPS = 1.0, 200  # at most, between two checks for a signal on any process
GRACE_SECONDS = 3  # for rank 0 to record an error before the others end the job
LAUNCHER = "HELDOUT_LAUNCHER_PID"
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


class SignalPoll:
    """Tells all processes of a signal that any of them has received.

    Asking the others waits for the GPU, so it is done only about once a second.
    """

    def __init__(self, signals: Signals, trainer: Trainer) -> None:
        self.signals, self.strategy, self.shared = signals, trainer.strategy, trainer.world_size > 1
        self.steps, self.interval, self.since = 0, 1, time.monotonic()

    def is_due(self) -> bool:
        """Whether to ask for a `signal` now. Call it once a step. All processes get one answer."""
        self.steps += 1
        return self.steps >= self.interval if self.shared else bool(self.signals.received)

    def signal(self) -> int:
        """The signal's number, or 0. All processes must call it together."""
        if not self.shared:
            return self.signals.received
        step_seconds = (time.monotonic() - self.since) / max(self.steps, 1)
        own = torch.tensor([self.signals.received, step_seconds], device=self.strategy.root_device)
        number, slowest = self.strategy.reduce(own, reduce_op="max").tolist()
        self.interval = min(POLL_STEPS, int(POLL_SECONDS / max(slowest, 1e-6)))
        self.steps, self.since = 0, time.monotonic()
        return int(number)


@contextmanager
def together(trainer: Trainer) -> Iterator[None]:
    """Keep a fit's processes in step: none leaves while rank 0 writes, or outlives a failure."""
    launcher = int(os.environ.get(LAUNCHER, 0))
    if trainer.world_size > 1 and trainer.is_global_zero:
        os.environ[LAUNCHER] = str(os.getpid())  # for the processes that Lightning starts
    elif trainer.world_size > 1 and launcher:
        leave_with(launcher, GRACE_SECONDS)  # a script may well end a little later here
    try:
        yield
    except Interrupted:
        trainer.strategy.barrier()
        raise
    except BaseException as error:
        if trainer.world_size > 1:
            _stop_the_others(trainer)
            if LOST_PEER.search(str(error)):
                raise UserError("another process of this job has stopped.") from error
        raise
    finally:
        os.environ.pop(LAUNCHER, None)
    trainer.strategy.barrier()


@contextmanager
def alone() -> Iterator[int | None]:
    """Hide the process group, so that nothing waits for it. Yields the rank, or None if no DDP."""
    if not (dist.is_available() and dist.is_initialized()):
        yield None
        return
    rank, world = dist.get_rank(), dist.GroupMember.WORLD
    dist.GroupMember.WORLD = None
    try:
        yield rank
    finally:
        dist.GroupMember.WORLD = world


def _stop_the_others(trainer: Trainer) -> None:
    if trainer.strategy.root_device.type == "cuda":
        atexit.register(os._exit, 1)  # NCCL's own shutdown would wait for the others
    if not trainer.is_global_zero:
        # If rank 0 has the same error, it gets time to record it and to be the one who reports.
        time.sleep(GRACE_SECONDS)
    elif trainer.strategy.launcher:
        trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
