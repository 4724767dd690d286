"""The executor interface: jobs go in, outcomes come out, and a signal loses nothing."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from heldout.analysis.executors.jobs import Job, Outcome
from heldout.reports.terminal import LOG_SECONDS
from heldout.runs.fit.signals import Interrupted, Signals

POLL_SECONDS = 0.2  # the longest that `poll` waits, and so that a signal goes unnoticed


class Executor(ABC):
    """Trains jobs side by side. It can be given more until `shutdown`.

    Example:
        pool = Pool()
        outcomes = pool.run([Job(recipe, Path("runs/a"))])
        pool.shutdown()
    """

    @abstractmethod
    def submit(self, job: Job) -> None: ...

    @abstractmethod
    def poll(self) -> dict[Path, Outcome]:
        """Wait a moment, and return the outcomes that are new, by their job's folder."""

    @abstractmethod
    def state(self) -> str:
        """What is going on, in a few words."""

    @abstractmethod
    def shutdown(self) -> None:
        """End the workers. A run that is training saves itself first."""

    def run(self, jobs: Sequence[Job], quiet: bool = False, brief: bool = False) -> list[Outcome]:
        """An outcome for each job, in order. `brief` leaves out the line for each run that ends."""
        by_folder = {job.folder: job for job in jobs}
        outcomes: dict[Path, Outcome] = {}
        spoke_at = time.monotonic()

        def say(text: str) -> None:
            nonlocal spoke_at
            spoke_at = time.monotonic()
            counter = "" if brief else f"[{len(outcomes)}/{len(by_folder)}] "
            print(counter + text, file=sys.stderr, flush=True)

        with Signals() as signals:
            for job in by_folder.values():
                self.submit(job)
            while len(outcomes) < len(by_folder):
                ended = self.poll()
                if signals.received:  # a worker that has left since then has not failed
                    self.shutdown()
                    raise Interrupted(signals.received, str(jobs[0].folder.parent))
                for folder, outcome in ended.items():
                    outcomes[folder] = outcome
                    if not (quiet or brief):
                        say(_ending(by_folder[folder], outcome))
                if not quiet and time.monotonic() - spoke_at > LOG_SECONDS:
                    say(self.state())
        return [outcomes[job.folder] for job in jobs]


def _ending(job: Job, outcome: Outcome) -> str:
    return f"{job.label} failed: {outcome.error.splitlines()[0]}" if outcome.error else str(job)
