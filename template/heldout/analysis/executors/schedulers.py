"""SLURM, and local processes that stand in for it. submitit sends the jobs to either."""

import hashlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit

from heldout.analysis.executors.chunk import Chunk
from heldout.config.schema import ClusterSettings
from heldout.errors import UserError

MOST_TIMEOUTS = 100  # of one job: 16 days at the limit in the recipe `cluster`
WARNING_SECONDS = 90  # before the time limit, for the runs to save themselves

Task = submitit.Job[Any]  # one job of an array


class Slurm:
    """Submits a study's jobs under one name, after cancelling any that a killed command left."""

    parent: int | None = None  # the process whose end stops the jobs. SLURM's jobs have none

    def __init__(self, settings: ClusterSettings, logs: Path) -> None:
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise UserError(
                "cluster.executor is slurm, but there is no sbatch here.\n"
                "  Give the command on the cluster's login node, or leave the recipe `cluster` out."
            )
        name = f"heldout-{hashlib.sha256(os.fsencode(logs)).hexdigest()[:12]}"
        self._ours = [f"--name={name}"]
        if "clusters" in settings.options:
            self._ours.append(f"--clusters={settings.options['clusters']}")
        self._executor = submitit.SlurmExecutor(logs, max_num_timeout=MOST_TIMEOUTS)
        self._executor.update_parameters(
            partition=settings.partition,
            time=settings.minutes,
            signal_delay_s=min(WARNING_SECONDS, 10 * settings.minutes),
            cpus_per_task=settings.cpus,
            gpus_per_node=settings.gpus or None,
            mem=f"{settings.memory_gb}G" if settings.memory_gb else None,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True, **settings.options},
            job_name=name,
        )
        while self._listed():  # until they have saved their runs, which new jobs then continue
            self.cancel([])
            time.sleep(2)

    def send(self, chunks: Sequence[Chunk], at_once: int) -> list[Task]:
        """Submit the chunks as one array, of which `at_once` jobs may run at a time."""
        self._executor.update_parameters(array_parallelism=at_once)
        return self._executor.submit_array(chunks)

    def ended(self, tasks: Sequence[Task]) -> list[Task]:
        """The tasks that are certainly neither waiting nor running."""
        listed = self._listed()
        return [] if listed is None else [task for task in tasks if task.job_id not in listed]

    def cancel(self, tasks: Sequence[Task]) -> None:
        self._command("scancel")

    def _listed(self) -> set[str] | None:
        """The ids of our jobs that are waiting or running, or None if SLURM does not answer.

        submitit's own `Job.done` asks sacct, which needs an accounting database, and would wait for
        ever on a cluster without one. `--all` includes hidden partitions.
        """
        answer = self._command("squeue", "--all", "--array", "--noheader", "--format=%i")
        if answer.returncode:
            return None
        return {word for word in answer.stdout.split() if word[0].isdigit()}

    def _command(self, program: str, *flags: str) -> subprocess.CompletedProcess[str]:
        # A user's SQUEUE_PARTITION or SCANCEL_STATE would hide jobs from these programs.
        own = f"{program.upper()}_"
        variables = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        words = [program, *self._ours, *flags]
        return subprocess.run(words, env=variables, capture_output=True, text=True, check=False)


class LocalProcesses:
    """Runs the same jobs as local processes, with the same time limit and requeue."""

    def __init__(self, settings: ClusterSettings, logs: Path) -> None:
        self.parent: int | None = os.getpid()
        self._executor = submitit.LocalExecutor(logs, max_num_timeout=MOST_TIMEOUTS)
        self._executor.update_parameters(
            timeout_min=settings.minutes, gpus_per_node=settings.gpus, stderr_to_stdout=True
        )

    def send(self, chunks: Sequence[Chunk], at_once: int) -> list[Task]:
        """Start the first `at_once` chunks, since there is no queue for the others."""
        return self._executor.submit_array(chunks[:at_once])

    def ended(self, tasks: Sequence[Task]) -> list[Task]:
        return [task for task in tasks if task.done()]

    def cancel(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if not task.done():
                with suppress(ProcessLookupError):
                    os.kill(int(task.job_id), signal.SIGTERM)
