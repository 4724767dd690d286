"""Train runs on a cluster. A `Job` is one run, and each SLURM job trains a chunk of them.

SLURM limits how many run at once, and submitit requeues a job that is pre-empted or out of time.
This module resubmits the runs of a SLURM job that ended without a result.
"""

import dataclasses
import math
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from submitit.core.utils import FailedJobError, FailedSubmissionError

from heldout.analysis.executors.base import POLL_SECONDS, Executor
from heldout.analysis.executors.chunk import Chunk
from heldout.analysis.executors.jobs import Job, Outcome
from heldout.analysis.executors.schedulers import LocalProcesses, Slurm, Task
from heldout.config.schema import ClusterSettings
from heldout.errors import UserError

ASK_SECONDS = 10  # between requests to the scheduler, which the whole cluster shares
MOST_LOSSES = 3  # a run fails once this many SLURM jobs in a row end without a step of progress
NFS_SECONDS = 90  # for another machine's file to appear. NFS caches a miss for up to 60.


@dataclasses.dataclass
class Sent:
    """A chunk on the cluster, and the `steps` that its runs had made when it was sent."""

    task: Task
    jobs: list[Job]
    steps: int


class Cluster(Executor):
    """Keeps up to `settings.jobs` SLURM jobs at work. Their logs go into `folder`/cluster/logs."""

    def __init__(self, settings: ClusterSettings, folder: Path) -> None:
        self.settings, self.logs = settings, folder.absolute() / "cluster" / "logs"
        self.logs.mkdir(parents=True, exist_ok=True)
        kind = Slurm if settings.executor == "slurm" else LocalProcesses
        self._scheduler = kind(settings, self.logs)
        self._waiting: list[Job] = []
        self._sent: list[Sent] = []
        self._losses: Counter[Path] = Counter()  # by run folder
        self._was_accepted = False
        self._next_send = self._next_question = 0.0

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def poll(self) -> dict[Path, Outcome]:
        free = self.settings.jobs - len(self._sent)
        if self._waiting and free > 0 and time.monotonic() >= self._next_send:
            self._send(free)
        time.sleep(POLL_SECONDS)
        ended = []
        if self._sent and time.monotonic() >= self._next_question:
            self._next_question = time.monotonic() + ASK_SECONDS
            ended = self._scheduler.ended([sent.task for sent in self._sent])
        files = {file.name for file in self.logs.iterdir()}  # a listing is fresh, even on NFS
        outcomes: dict[Path, Outcome] = {}
        for sent in list(self._sent):
            has_result = sent.task.paths.result_pickle.name in files
            if has_result or sent.task in ended:
                self._sent.remove(sent)
                outcomes |= self._received(sent) if has_result else self._lost(sent)
        return outcomes

    def state(self) -> str:
        begun = [
            str(job) for sent in self._sent for job in sent.jobs if job.status == "interrupted"
        ]
        ids = ", ".join(sent.task.job_id for sent in self._sent)
        return f"jobs {ids}: {'; '.join(begun) or 'waiting for the scheduler'}"

    def shutdown(self) -> None:
        if self._sent:
            self._scheduler.cancel([sent.task for sent in self._sent])

    def _send(self, at_once: int) -> None:
        shares = share_out(self._waiting, at_once, self.settings)
        workers = None if self.settings.gpus else self.settings.cpus
        chunks = [Chunk(jobs, workers, self._scheduler.parent) for jobs in shares]
        steps = [_steps(jobs) for jobs in shares]
        try:
            tasks = self._scheduler.send(chunks, at_once)
        except (FailedJobError, FailedSubmissionError) as error:
            self._refused(str(error).strip().splitlines()[-1][:300])
            return
        self._was_accepted = True
        self._sent += map(Sent, tasks, shares, steps)
        self._waiting = [job for jobs in shares[len(tasks) :] for job in jobs]

    def _refused(self, reason: str) -> None:
        """Raise if SLURM has refused the very first job. A later refusal may pass, so it warns."""
        if not self._was_accepted:
            raise UserError(f"SLURM refused the job: {reason}\n  Check cluster.*")
        warnings.warn(f"SLURM refused a job, which will be sent again: {reason}", stacklevel=1)
        self._next_send = time.monotonic() + ASK_SECONDS

    def _received(self, sent: Sent) -> dict[Path, Outcome]:
        try:
            outcomes = sent.task.result()
        except FailedJobError:
            return self._lost(sent)
        pairs = zip(sent.jobs, outcomes, strict=True)
        return {job.folder: _seen_from_here(job, outcome) for job, outcome in pairs}

    def _lost(self, sent: Sent) -> dict[Path, Outcome]:
        """Send its runs again. Returns the outcomes of those that have been lost too often."""
        made_progress = _steps(sent.jobs) > sent.steps
        error = (
            f"its job ended {MOST_LOSSES} times without progress. See {sent.task.paths.stdout}\n"
            "  If it lacks time or memory, raise cluster.minutes or cluster.memory_gb."
        )
        failed = {}
        for job in sent.jobs:
            self._losses[job.folder] = 0 if made_progress else self._losses[job.folder] + 1
            if self._losses[job.folder] < MOST_LOSSES:
                self._waiting.append(job)
            else:
                failed[job.folder] = Outcome(job.run, error=error)
        return failed


def share_out(jobs: Sequence[Job], at_once: int, settings: ClusterSettings) -> list[list[Job]]:
    """The runs of each chunk. They are dealt in turn, so that each gets some of every arm.

    A SLURM job waits in the queue and imports torch, which costs more than a short run. So there
    are only as many chunks as can run at once, and fewer if GPUs or cores would be left idle.
    """
    if settings.runs_per_job:
        count = math.ceil(len(jobs) / settings.runs_per_job)
    else:
        takes_one_device = all(job.recipe.trainer.get("devices", 1) == 1 for job in jobs)
        side_by_side = (settings.gpus or settings.cpus) if takes_one_device else 1
        count = min(at_once, math.ceil(len(jobs) / side_by_side))
    return [list(jobs[first::count]) for first in range(count)]


def _steps(jobs: Sequence[Job]) -> int:
    runs = (job.run for job in jobs)
    return sum(run.summary["cost"].get("steps", 0) for run in runs if run)


def _seen_from_here(job: Job, outcome: Outcome) -> Outcome:
    """The outcome, once this machine too can see that its run has finished."""
    deadline = time.monotonic() + NFS_SECONDS
    while not (outcome.error or job.status == "finished"):
        if time.monotonic() > deadline:
            problem = f"its job has finished, but {job.folder} does not show that here."
            return Outcome(job.run, error=f"{problem}\n  The nodes must share this folder.")
        time.sleep(POLL_SECONDS)
        for folder in (job.folder.parent.parent, job.folder.parent, job.folder):
            with suppress(OSError):
                list(folder.iterdir())  # which makes NFS look again
    return dataclasses.replace(outcome, run=job.run)
