"""Run jobs side by side, one for each core or GPU, in processes that outlive a job.

Workers are forked where that is safe, so they inherit the imports and the data. A team is the
processes that share one job: a single one, or one for each device under DDP.
"""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest.mock import patch

import joblib
import torch
import wandb  # noqa: F401  (every run needs it, and forked workers inherit it)

from heldout.analysis.study.jobs import Job, Outcome, perform
from heldout.config.schema import Recipe
from heldout.errors import UserError
from heldout.reports.terminal import LOG_SECONDS
from heldout.runs import hardware
from heldout.runs.quiet import no_chatter
from heldout.runs.signals import Interrupted, Signals

GRACE_SECONDS = 60  # for a worker to save its run and leave


def run_all(jobs: Sequence[Job], workers: int | None = None, quiet: bool = False) -> list[Outcome]:
    """An outcome for each job, in order. A signal saves the runs and raises Interrupted."""
    with no_chatter():
        launched, sizes = hardware.launched(), [hardware.processes(job.recipe) for job in jobs]
    if launched not in ((1, 0), (1, 1)):
        raise UserError(
            "a study starts its own processes, on one machine.\n"
            "  Start it once, without torchrun or several srun tasks."
        )
    progress = _Progress(jobs, quiet)
    with Signals() as signals:
        for size in dict.fromkeys(sizes):
            waiting = deque(number for number in range(len(jobs)) if sizes[number] == size)
            _share_out(jobs, waiting, size, workers, signals, progress)
            if signals.received:  # also one that came while the workers were leaving
                raise Interrupted(signals.received, str(jobs[0].folder.parent))
    return [progress.outcomes[number] for number in range(len(jobs))]


def _share_out(
    jobs: Sequence[Job],
    waiting: deque[int],
    size: int,
    workers: int | None,
    signals: Signals,
    progress: "_Progress",
) -> None:
    places = _places(jobs[waiting[0]].recipe, size, workers)
    teams = [_Team(jobs, size, place) for place in places]
    try:
        while not signals.received and (waiting or any(team.busy for team in teams)):
            for team in teams:
                if waiting and not team.busy:
                    team.give(waiting.popleft())
            wait([pipe for team in teams for pipe in team.busy], timeout=0.2)
            for team in teams:
                # After a signal, a worker that has left has not failed.
                if (outcome := team.collect()) and not signals.received:
                    progress.done(team.number, outcome)
            progress.tick([team.number for team in teams if team.busy])
    finally:
        for team in teams:
            team.ask_to_leave()
        for team in teams:
            team.disband(GRACE_SECONDS)


def _places(recipe: Recipe, size: int, workers: int | None) -> list[str | None]:
    """The GPUs of each team, as CUDA_VISIBLE_DEVICES names them. None leaves that as it is."""
    if not (gpus := hardware.gpus_for(recipe)):
        apple = recipe.trainer.get("accelerator") != "cpu" and torch.backends.mps.is_available()
        return [None] * (workers or (1 if apple else max(1, joblib.cpu_count() // size)))
    if isinstance(devices := recipe.trainer.get("devices"), list) or "," in str(devices):
        return [None] * (workers or 1)  # the recipe names its GPUs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(gpu) for gpu in range(gpus)]
    shares = [",".join(names[n * size : (n + 1) * size]) for n in range(max(1, gpus // size))]
    return [shares[team % len(shares)] for team in range(workers or len(shares))]


def _start_method() -> str:
    """Neither CUDA, which any import may have started, nor macOS's libraries survive a fork."""
    return "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"


class _Team:
    def __init__(self, jobs: Sequence[Job], size: int, gpus: str | None) -> None:
        self.jobs, self.size, self.gpus = jobs, size, gpus
        self.members: dict[Connection, Any] = {}
        self.busy: list[Connection] = []
        self.number = -1
        self._outcomes: dict[Connection, Outcome] = {}

    def give(self, number: int) -> None:
        if not self.members:
            self._start()
        self.number, self.busy, self._outcomes = number, list(self.members), {}
        for pipe in self.members:
            with suppress(OSError):  # `collect` finds out that it has died
                pipe.send(number)

    def collect(self) -> Outcome | None:
        """The job's outcome, once every member has finished or one has failed."""
        for pipe in [pipe for pipe in self.busy if pipe.poll()]:
            self.busy.remove(pipe)
            try:
                outcome = self._outcomes[pipe] = pipe.recv()
            except (EOFError, OSError):
                outcome = Outcome(self.jobs[self.number].run, error=_death(self.members[pipe]))
            if outcome.error:
                if self.size > 1 or pipe not in self._outcomes:
                    self.disband(0)  # it has died, or the other ranks wait for it in vain
                return outcome
            if not self.busy:
                return self._outcomes[next(iter(self.members))]
        return None

    def ask_to_leave(self) -> None:
        for pipe, process in self.members.items():
            with suppress(OSError):
                pipe.send(None)
            if self.busy:
                process.terminate()  # a run that is training saves itself first

    def disband(self, seconds: float) -> None:
        for pipe, process in self.members.items():
            process.join(seconds)
            process.kill()
            process.join()
            pipe.close()
        self.members, self.busy = {}, []

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(_start_method())
        shared = {} if self.gpus is None else {"CUDA_VISIBLE_DEVICES": self.gpus}
        if self.size > 1:
            shared |= _rendezvous(self.size)
        for rank in range(self.size):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if self.size > 1 else {}
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self.jobs, theirs, rank))
            with patch.dict(os.environ, shared | own):  # so that its imports see them too
                process.start()
            theirs.close()
            self.members[ours] = process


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


def _serve(jobs: Sequence[Job], pipe: Connection, rank: int) -> None:
    gc.freeze()  # else each collection walks, and so copies, all that was inherited
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes it on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(2, 1)  # standard output is the study's
    torch.set_num_threads(1)
    threading.Thread(target=_follow_parent, daemon=True).start()
    with suppress(Interrupted, KeyboardInterrupt, EOFError):
        while (number := pipe.recv()) is not None:
            pipe.send(perform(jobs[number], measuring=rank == 0))


def _follow_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)  # a run can be killed at any moment, and an orphan would keep its folder locked


def _death(process: Any) -> str:
    process.join(GRACE_SECONDS)
    if process.exitcode == -signal.SIGKILL:
        return "its process was killed, perhaps for want of memory.\n  Try fewer --workers."
    return f"its process ended with code {process.exitcode}."


class _Progress:
    """A line for each run that ends, and one now and then while none does."""

    def __init__(self, jobs: Sequence[Job], quiet: bool) -> None:
        self.jobs, self.quiet = jobs, quiet
        self.outcomes: dict[int, Outcome] = {}
        self._spoke = time.monotonic()

    def done(self, number: int, outcome: Outcome) -> None:
        self.outcomes[number] = outcome
        if outcome.error:
            self._say(f"{self._label(number)} failed: {outcome.error.splitlines()[0]}")
        else:
            self._say(self._state(number))

    def tick(self, running: list[int]) -> None:
        if running and time.monotonic() - self._spoke > LOG_SECONDS:
            self._say("at work on " + "; ".join(map(self._state, running)))

    def _label(self, number: int) -> str:
        return self.jobs[number].label or self.jobs[number].folder.name

    def _state(self, number: int) -> str:
        run = self.jobs[number].run
        return f"{self._label(number)}: {run.summary['epochs'] if run else 0} epochs"

    def _say(self, text: str) -> None:
        self._spoke = time.monotonic()
        if not self.quiet:
            print(f"[{len(self.outcomes)}/{len(self.jobs)}] {text}", file=sys.stderr, flush=True)
