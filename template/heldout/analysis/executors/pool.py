"""Run jobs on this machine, one for each core or GPU.

Workers are forked where that is safe, so they inherit the imports and the data. One that dies takes
no other run with it.
"""

import os
import socket
from collections import deque
from multiprocessing.connection import wait
from pathlib import Path

import joblib
import torch

from heldout.analysis.executors.base import POLL_SECONDS, Executor
from heldout.analysis.executors.jobs import Job, Outcome, pickled
from heldout.analysis.executors.worker import Worker
from heldout.config.schema import Recipe
from heldout.data.prepare import DataCache
from heldout.errors import UserError
from heldout.runs.fit import hardware
from heldout.runs.fit.devices import gpus_for
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.fit.signals import Interrupted


class Pool(Executor):
    """Trains at most `workers` runs at once, which read their data through `cache`."""

    def __init__(self, workers: int | None = None, cache: DataCache | None = None) -> None:
        with no_chatter():
            if hardware.launched() not in ((1, 0), (1, 1)):
                raise UserError(
                    "a study starts its own processes.\n  Start it once, without torchrun or "
                    "several srun tasks. For several machines, add the recipe `cluster`."
                )
        self.workers, self.cache = workers, cache or DataCache()
        self._waiting: deque[tuple[Job, int]] = deque()  # with the processes that each needs
        self._groups: list[WorkerGroup] = []

    def submit(self, job: Job) -> None:
        with no_chatter():
            self._waiting.append((job, hardware.processes(job.recipe)))
        self._hand_out()

    def poll(self) -> dict[Path, Outcome]:
        workers = (worker for group in self._groups for worker in group.workers)
        wait([worker.pipe for worker in workers if worker.is_busy], POLL_SECONDS)
        ended = {}
        for group in self._groups:
            job = group.job
            if job is None:
                continue
            try:
                outcome = group.collect(job)
            except Interrupted:  # it has saved itself, so it can go on
                self._waiting.appendleft((job, group.size))
                continue
            if outcome:
                ended[job.folder] = outcome
        self._hand_out()
        return ended

    def state(self) -> str:
        return "at work on " + "; ".join(str(group.job) for group in self._groups if group.job)

    def shutdown(self) -> None:
        for group in self._groups:
            group.stop()
        for group in self._groups:
            group.join()

    def _hand_out(self) -> None:
        while self._waiting:
            job, size = self._waiting[0]
            if not self._groups or self._groups[0].size != size:
                # The devices are divided anew, once the runs of the earlier size have ended.
                if any(group.job for group in self._groups):
                    return
                self.shutdown()
                shares = share_gpus(job.recipe, size, self.workers)
                self._groups = [WorkerGroup(size, gpus, self.cache) for gpus in shares]
            idle = next((group for group in self._groups if not group.job), None)
            if idle is None:
                return
            self._waiting.popleft()
            idle.give(job)


class WorkerGroup:
    """The processes that share a job: a single one, or one for each device under DDP."""

    def __init__(self, size: int, gpus: str | None, cache: DataCache) -> None:
        self.size, self.gpus, self.cache = size, gpus, cache
        self.job: Job | None = None
        self.workers: list[Worker] = []
        self._outcomes: dict[int, Outcome] = {}  # of the present job, by rank

    def give(self, job: Job) -> None:
        message = pickled(job)
        if not all(worker.is_alive for worker in self.workers):
            self._end()
        self.workers = self.workers or self._start()
        self.job, self._outcomes = job, {}
        for rank, worker in enumerate(self.workers):
            worker.give(message, rank)

    def collect(self, job: Job) -> Outcome | None:
        """The outcome of `job` once every process has finished or one has failed, else None."""
        try:
            for rank, worker in enumerate(self.workers):
                outcome = worker.answer() if worker.is_busy else None
                if outcome:
                    self._outcomes[rank] = outcome
        except Interrupted:
            self.stop()
            self.join()
            raise
        errors = [outcome.error for outcome in self._outcomes.values() if outcome.error]
        if not errors and len(self._outcomes) < self.size:
            return None
        if self.size > 1:  # a process group serves one run, and a failed rank leaves others waiting
            self._end()
        self.job = None
        return Outcome(job.run, error=errors[0]) if errors else self._outcomes[0]

    def stop(self, saving: bool = True) -> None:
        for worker in self.workers:
            worker.stop(saving)

    def join(self) -> None:
        for worker in self.workers:
            worker.join()
        self.job, self.workers = None, []

    def _end(self) -> None:
        self.stop(saving=False)
        self.join()

    def _start(self) -> list[Worker]:
        shared = {} if self.gpus is None else {"CUDA_VISIBLE_DEVICES": self.gpus}
        if self.size == 1:
            return [Worker(shared, self.cache)]
        shared |= _rendezvous(self.size)
        ranks = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(self.size))
        return [Worker(shared | own, self.cache) for own in ranks]


def share_gpus(recipe: Recipe, size: int, workers: int | None) -> list[str | None]:
    """For each group of `size` processes, its CUDA_VISIBLE_DEVICES. None leaves that as it is."""
    gpus, devices = gpus_for(recipe), recipe.trainer.get("devices")
    if not gpus:
        is_apple = recipe.trainer.get("accelerator") != "cpu" and torch.backends.mps.is_available()
        return [None] * (workers or (1 if is_apple else max(1, joblib.cpu_count() // size)))
    if isinstance(devices, list) or "," in str(devices):
        return [None] * (workers or 1)  # the recipe names its GPUs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(gpu) for gpu in range(gpus)]
    shares = [",".join(names[n * size : (n + 1) * size]) for n in range(max(1, gpus // size))]
    return [shares[group % len(shares)] for group in range(workers or len(shares))]


def _rendezvous(size: int) -> dict[str, str]:
    """What torchrun would set, so that Lightning starts no processes of its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {
        "TORCHELASTIC_RUN_ID": "heldout",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GROUP_RANK": "0",
    }
