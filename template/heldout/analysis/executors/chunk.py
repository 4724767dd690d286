"""What one job of a cluster does: it trains its share of the runs, and survives a requeue."""

import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import cloudpickle
from submitit.helpers import Checkpointable

from heldout.analysis.executors.base import POLL_SECONDS
from heldout.analysis.executors.jobs import Job, Outcome, pickled
from heldout.analysis.executors.pool import Pool
from heldout.runs.fit.signals import Interrupted


class Chunk(Checkpointable):
    """Trains `jobs` in a pool of `workers`, and returns their outcomes.

    It has no state of its own. Called again after a requeue, it finds in the run folders what is
    finished, and continues the rest. If given a `parent` process, it stops once that has gone.
    """

    def __init__(self, jobs: Sequence[Job], workers: int | None, parent: int | None) -> None:
        self.workers, self.parent, self.import_path = workers, parent, list(sys.path)
        # A job may hold the user's classes, which load only once the import path is set.
        self.jobs = [pickled(replace(job, folder=job.folder.absolute())) for job in jobs]

    def __call__(self) -> list[Outcome]:
        sys.path.extend(entry for entry in self.import_path if entry not in sys.path)
        if self.parent:
            threading.Thread(target=_stop_after, args=[self.parent], daemon=True).start()
        warned = threading.Event()

        def save_first(*_: object) -> None:
            warned.set()
            signal.raise_signal(signal.SIGTERM)

        # SIGUSR2 warns of the time limit or of pre-emption. submitit's handler requeues the job and
        # exits at once, so it gets the signal only when the runs have saved themselves.
        requeue = signal.signal(signal.SIGUSR2, save_first)
        pool = Pool(self.workers)
        try:
            return pool.run([cloudpickle.loads(job) for job in self.jobs])
        except Interrupted as stop:
            if warned.is_set():
                signal.signal(signal.SIGUSR2, requeue)
                signal.raise_signal(signal.SIGUSR2)
            sys.exit(128 + stop.number)
        finally:
            pool.shutdown()


def _stop_after(process: int) -> None:
    with suppress(ProcessLookupError):
        while True:
            os.kill(process, 0)  # sends nothing, but raises once the process has gone
            time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
