"""Run jobs on this machine, one for each core or GPU, in loky's worker processes.

Workers are forked where that is safe, so they inherit the imports and the data. Each has a pool of
its own, so that one that dies takes no other run with it.
"""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections import deque
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from pathlib import Path
from pickle import PicklingError
from typing import Any

import torch
import wandb  # noqa: F401  (every run needs it, and forked workers inherit it)
from joblib.externals import loky
from threadpoolctl import threadpool_limits

from heldout.analysis.executors.base import Executor
from heldout.analysis.executors.jobs import Job, Outcome, perform
from heldout.config.schema import Recipe
from heldout.data.prepare import DataCache
from heldout.errors import UserError
from heldout.runs import tracking
from heldout.runs.fit import hardware
from heldout.runs.fit.devices import gpus_for
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.fit.signals import Interrupted, leave_with

GRACE_SECONDS = 60  # for a worker to save its run and leave
DIED = "its process was killed or crashed, perhaps for want of memory.\n  Try fewer --workers."
UNSENT = "a callback cannot be pickled.\n  Name its class in trainer.callbacks instead."
SPAWN = "loky_init_main"  # which imports the user's script, as the recipe may name its classes
_worker = threading.local()  # in a worker: what it was started with


class Pool(Executor):
    """At most `workers` runs at once, which read their data through `cache`."""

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

    @property
    def has_room(self) -> bool:
        return not (self._waiting or (self._groups and all(group.job for group in self._groups)))

    def submit(self, job: Job) -> None:
        with no_chatter():
            self._waiting.append((job, hardware.processes(job.recipe)))
        self._hand_out()

    def poll(self) -> dict[Path, Outcome]:
        self._hand_out()
        busy = [(group, group.job) for group in self._groups if group.job]
        running = [[each for each in group.futures if not each.done()] for group, _ in busy]
        if running and all(running):
            wait([each for futures in running for each in futures], 0.2, FIRST_COMPLETED)
        ended = {}
        for group, job in busy:
            try:
                if outcome := group.collect():
                    ended[job.folder] = outcome
            except Interrupted:  # saved, so it can go on
                self._waiting.appendleft((job, group.size))
        return ended

    def state(self) -> str:
        return "at work on " + "; ".join(str(group.job) for group in self._groups if group.job)

    def shutdown(self) -> None:
        for group in self._groups:
            group.interrupt()
        for group in self._groups:
            wait(group.futures, GRACE_SECONDS)
            group.shutdown()

    def _hand_out(self) -> None:
        while self._waiting:
            job, size = self._waiting[0]
            if not self._groups or self._groups[0].size != size:
                if any(group.job for group in self._groups):
                    return
                self.shutdown()
                places = _places(job.recipe, size, self.workers)
                self._groups = [WorkerGroup(size, gpus, self.cache) for gpus in places]
            if not (idle := [group for group in self._groups if not group.job]):
                return
            idle[0].give(self._waiting.popleft()[0])


class WorkerGroup:
    """The processes that share a job: a single one, or one for each device under DDP."""

    def __init__(self, size: int, gpus: str | None, cache: DataCache) -> None:
        self.size, self.gpus, self.cache = size, gpus, cache
        self.job: Job | None = None
        self.futures: list[Future[Outcome]] = []
        self._pools: list[Any] = []
        self._pids: list[Future[int]] = []

    def give(self, job: Job) -> None:
        self._pools = self._pools or self._start()
        try:
            self._pids = [pool.submit(os.getpid) for pool in self._pools]
            self.futures = [pool.submit(_work, job, rank) for rank, pool in enumerate(self._pools)]
            self.job = job
        except BrokenExecutor:  # it died while it was idle
            self.shutdown()
            self.give(job)

    def collect(self) -> Outcome | None:
        """The job's outcome, once every process has finished or one has failed."""
        assert self.job
        try:
            outcomes = [future.result() for future in self.futures if future.done()]
        except (BrokenExecutor, PicklingError) as error:
            outcome = Outcome(self.job.run, error=UNSENT if type(error) is PicklingError else DIED)
            self.shutdown()
            return outcome
        except Interrupted:
            self.shutdown()
            raise
        failed = [outcome for outcome in outcomes if outcome.error]
        if not failed and len(outcomes) < self.size:
            return None
        if self.size > 1:  # a process group serves one run, and a failed rank leaves others waiting
            self.shutdown()
        self.job, self.futures = None, []
        return (failed or outcomes)[0]

    def interrupt(self) -> None:
        for pid, future in zip(self._pids, self.futures, strict=False):
            if not future.done() and pid.done():
                with suppress(OSError, BrokenExecutor):
                    os.kill(pid.result(), signal.SIGTERM)
        if not all(pid.done() for pid in self._pids):  # still starting, with nothing to save
            self.shutdown()

    def shutdown(self) -> None:
        stuck = not all(future.done() for future in self.futures)
        for pool in self._pools:
            pool.shutdown(kill_workers=stuck)
        self.job, self.futures, self._pools, self._pids = None, [], [], []

    def _start(self) -> list[Any]:
        shared = {} if self.gpus is None else {"CUDA_VISIBLE_DEVICES": self.gpus}
        if self.size > 1:
            shared |= _rendezvous(self.size)
        forks = _can_fork()
        context = multiprocessing.get_context("fork") if forks else loky.backend.get_context(SPAWN)
        pools = []
        for rank in range(self.size):
            env = shared | dict.fromkeys(("RANK", "LOCAL_RANK") * (self.size > 1), str(rank))
            given = {"initializer": _begin, "initargs": (env, self.cache if forks else None)}
            pools.append(loky.ProcessPoolExecutor(1, context=context, env=env, **given))
        return pools


def _can_fork() -> bool:
    """Neither CUDA, which any import may have started, nor macOS's libraries survive a fork."""
    return sys.platform == "linux" and not torch.cuda.device_count()


def _places(recipe: Recipe, size: int, workers: int | None) -> list[str | None]:
    """The GPUs of each group, as CUDA_VISIBLE_DEVICES names them. None leaves that as it is."""
    if not (gpus := gpus_for(recipe)):
        apple = recipe.trainer.get("accelerator") != "cpu" and torch.backends.mps.is_available()
        return [None] * (workers or (1 if apple else max(1, loky.cpu_count() // size)))
    if isinstance(devices := recipe.trainer.get("devices"), list) or "," in str(devices):
        return [None] * (workers or 1)  # the recipe names its GPUs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(gpu) for gpu in range(gpus)]
    sets = [",".join(names[n * size : (n + 1) * size]) for n in range(max(1, gpus // size))]
    return [sets[group % len(sets)] for group in range(workers or len(sets))]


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


def _begin(env: dict[str, str], cache: DataCache | None) -> None:
    gc.freeze()  # else each collection walks, and so copies, all that was inherited
    _worker.cache = cache or DataCache()
    os.environ.update(env)
    os.environ.pop("SLURM_NTASKS", None)  # or Lightning takes each run for the whole SLURM job
    tracking.detach()
    multiprocessing.set_start_method(None, force=True)  # loky's own is no use to a DataLoader
    for name in ("SIGINT", "SIGUSR2"):  # Ctrl-C, and SLURM's time limit: the parent passes them on
        signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _leave)
    os.dup2(2, 1)  # standard output is the study's
    torch.set_num_threads(1)
    threadpool_limits(1)  # OpenMP also hangs in a fork, if the parent has used more
    leave_with(os.getppid())  # an orphan would keep its run's folder locked


def _work(job: Job, rank: int) -> Outcome:
    return perform(job, _worker.cache, measuring=rank == 0)


def _leave(number: int, frame: object) -> None:
    raise Interrupted(number, "")
