"""Run jobs on a SLURM cluster, through submitit and a queue in the study's folder.

Each SLURM job takes run after run from the queue, so it pays for its imports and its wait once. It
claims a run by moving that run's file from todo/ to jobs/ID/, which is atomic on a shared file
system too. What a lost job had claimed is queued again, and continues from its last checkpoint.
"""

import dataclasses
import hashlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import cloudpickle
import submitit
from filelock import FileLock, Timeout

from heldout.analysis.executors.base import Executor
from heldout.analysis.executors.jobs import Job, Outcome
from heldout.analysis.executors.pool import Pool
from heldout.config.schema import ClusterSettings
from heldout.errors import UserError
from heldout.files import writing
from heldout.runs.fit.signals import Signals

POLL_SECONDS = 0.2  # of the queue
ROLL_CALL_SECONDS = 10  # between questions to the scheduler
IDLE_SECONDS = 120  # that a job waits for more work


class Slurm(Executor):
    """Keeps up to `settings.jobs` jobs at work. It adopts those that an earlier command left."""

    def __init__(self, settings: ClusterSettings, folder: Path) -> None:
        self.settings, self.queue = settings, folder.absolute() / "cluster"
        self.name = f"heldout-{_hashed(self.queue)}"
        for part in ("todo", "done", "jobs"):
            (self.queue / part).mkdir(parents=True, exist_ok=True)
        for file in (*self.queue.glob("todo/*"), *self.queue.glob("done/*")):
            file.unlink(missing_ok=True)
        self._submitter = self._new_submitter()
        self._open: dict[str, Job] = {}  # by the name of its file
        self._unsent: list[str] = []
        self._alive: set[str] = set()
        self._sent: dict[str, submitit.Job[None]] = {}
        self._roll_call, self._progress, self._losses = 0.0, -1, 0

    def submit(self, job: Job) -> None:
        name = f"{time.time_ns()}-{secrets.token_hex(2)}.{_hashed(job.folder.absolute())}"
        self._open[name] = job
        self._unsent.append(name)

    def poll(self) -> dict[Path, Outcome]:
        time.sleep(POLL_SECONDS)
        ended = {}
        for name in self._open.keys() & {file.name for file in self.queue.glob("done/*")}:
            job, file = self._open.pop(name), self.queue / "done" / name
            outcome = cloudpickle.loads(file.read_bytes())
            ended[job.folder] = dataclasses.replace(outcome, run=job.run)
            file.unlink()
            self._losses = 0
        if self._open and time.monotonic() > self._roll_call:
            self._roll_call = time.monotonic() + ROLL_CALL_SECONDS
            self._replace_lost_jobs()
        # A job of an earlier command may still be training one of these.
        claimed = {file.suffix for file in self.queue.glob("jobs/*/*")} if self._unsent else ()
        for name in [name for name in self._unsent if Path(name).suffix not in claimed]:
            self._unsent.remove(name)
            if name in self._open:
                job = dataclasses.replace(job := self._open[name], folder=job.folder.absolute())
                _write(self.queue / "todo" / name, job)
        return ended

    def state(self) -> str:
        claimed = [self._open.get(file.name) for file in self.queue.glob("jobs/*/*")]
        doing = "; ".join(str(job) for job in claimed if job) or "waiting for the scheduler"
        return f"jobs {', '.join(sorted(self._alive))}: {doing}"

    def shutdown(self) -> None:
        subprocess.run(["scancel", f"--name={self.name}"], check=False)

    def _new_submitter(self) -> submitit.Executor:
        if not shutil.which("sbatch"):
            raise UserError(
                "cluster.executor is slurm, but there is no sbatch here.\n"
                "  Give the command on the cluster's login node, or leave the recipe `cluster` out."
            )
        settings = self.settings
        submitter = submitit.SlurmExecutor(self.queue / "logs")
        submitter.update_parameters(
            job_name=self.name,
            partition=settings.partition,
            time=settings.minutes,
            signal_delay_s=min(90, 10 * settings.minutes),
            cpus_per_task=settings.cpus,
            gpus_per_node=settings.gpus or None,
            mem=settings.memory_gb and f"{settings.memory_gb}G",
            stderr_to_stdout=True,
            additional_parameters={"no-requeue": True} | settings.options,  # we send a new one
        )
        return submitter

    def _living(self, known: set[str]) -> set[str]:
        # submitit would ask sacct, which not every cluster has.
        command = ["squeue", "--noheader", "--format=%i", f"--name={self.name}"]
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        return known if answer.returncode else set(answer.stdout.split())

    def _send(self) -> str:
        workers = None if self.settings.gpus else self.settings.cpus
        try:
            job = self._submitter.submit(serve, self.queue, workers, sys.path)
        except submitit.core.utils.FailedJobError as error:
            reason = str(error).strip().splitlines()[-1][:300]
            raise UserError(f"SLURM refused the job: {reason}\n  Check cluster.*") from None
        self._sent[job.job_id] = job
        return job.job_id

    def _replace_lost_jobs(self) -> None:
        known = {folder.name for folder in self.queue.glob("jobs/*")}
        self._alive = self._living(known)
        for id in known - self._alive:
            folder = self.queue / "jobs" / id
            self._unsent += [file.name for file in folder.iterdir() if file.name in self._open]
            shutil.rmtree(folder, ignore_errors=True)
            progress = sum(job.epochs for job in self._open.values())
            self._losses = self._losses + 1 if progress == self._progress else 0
            self._progress = progress
            if self._losses > self.settings.jobs + 1:
                raise UserError(
                    f"the jobs keep ending before an epoch does. See {self.queue / 'logs'}/{id}_*\n"
                    "  If they lack time or memory, raise cluster.minutes or cluster.memory_gb."
                )
        while len(self._alive) < min(self.settings.jobs, len(self._open)):
            self._alive.add(id := self._send())
            (self.queue / "jobs" / id).mkdir(exist_ok=True)


class Rehearsal(Slurm):
    """The same queue, with submitit's local processes in place of SLURM's jobs."""

    def shutdown(self) -> None:
        for id in self._living({folder.name for folder in self.queue.glob("jobs/*")}):
            with suppress(ProcessLookupError):
                os.kill(int(id), signal.SIGTERM)

    def _new_submitter(self) -> submitit.Executor:
        submitter = submitit.LocalExecutor(self.queue / "logs")
        submitter.update_parameters(
            timeout_min=self.settings.minutes,
            gpus_per_node=self.settings.gpus,
            stderr_to_stdout=True,
        )
        return submitter

    def _living(self, known: set[str]) -> set[str]:
        return {id for id in known if self._is_alive(id)}

    def _is_alive(self, id: str) -> bool:
        if id in self._sent:
            return not self._sent[id].done()
        try:
            with FileLock(self.queue / "jobs" / id / ".lock", blocking=False):
                return False
        except Timeout:
            return True


def serve(queue: Path, workers: int | None, import_path: list[str]) -> None:
    """One job: train what the queue holds, until it stays empty or the job is told to end."""
    sys.path.extend(entry for entry in import_path if entry not in sys.path)
    claims = queue / "jobs" / submitit.JobEnvironment().job_id
    claims.mkdir(exist_ok=True)
    pool, busy_at = Pool(workers), time.monotonic()
    held: dict[Path, Path] = {}
    with Signals() as signals, FileLock(claims / ".lock"):
        # submitit's warning of the time limit
        signal.signal(signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGTERM))
        while time.monotonic() - busy_at < IDLE_SECONDS:
            claims.mkdir(exist_ok=True)  # in case this job was taken for lost
            for file in sorted(queue.glob("todo/[!.]*")) if pool.has_room else ():
                with suppress(FileNotFoundError):  # another job was quicker
                    file = file.rename(claims / file.name)
                    job = cloudpickle.loads(file.read_bytes())
                    held[job.folder] = file
                    pool.submit(job)
                    break
            ended = pool.poll()
            if signals.received:
                break
            for folder, outcome in ended.items():
                _write(queue / "done" / held[folder].name, outcome)
                held.pop(folder).unlink()
            if held or ended:
                busy_at = time.monotonic()
            else:
                time.sleep(POLL_SECONDS)
        pool.shutdown()


def _write(path: Path, value: object) -> None:
    with writing(path) as file:
        cloudpickle.dump(value, file)


def _hashed(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
