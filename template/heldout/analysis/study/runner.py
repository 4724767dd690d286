"""Train a study's arms, which each change the baseline. `tune` and `diagnose` use this too."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback

from heldout import recipe as recipes
from heldout.analysis.executors.base import Executor
from heldout.analysis.executors.jobs import Job, Outcome
from heldout.analysis.executors.pool import Pool
from heldout.analysis.study.arms import Plan, differences
from heldout.analysis.study.folder import StudyFolder, folder_name
from heldout.analysis.study.setup import StudySetup
from heldout.config.schema import Recipe
from heldout.data.prepare import DataCache
from heldout.errors import UserError
from heldout.files import Place
from heldout.runs.fit.signals import Interrupted
from heldout.runs.store.folder import Run

CLUSTER_COUNTS = ("jobs", "runs_per_job", "cpus", "minutes")
JOB_TYPE_LENGTH = 64  # W&B refuses a longer one


class StudyRunner:
    """Holds a study's folder and its workers. Runs that are there already are kept or continued.

    Building one reads the data and checks the recipe. Entering it makes the folder, and leaving it
    without an error marks that finished.

    Args:
        recipe: the baseline. Its `cluster` keys choose the executor.
        out: the folder. Unless given, the one in which this request was interrupted, or a new one.
        request: what was asked besides the recipe, with its `verb`. It goes into study.json.
        callbacks: instances, of which every run gets a copy.
        workers: the number of runs at once on this machine.
        quiet: print no progress.
        cache: the data, if the caller has read it already.

    Example:
        with StudyRunner(recipe, request={"verb": "study"}) as runner:
            wide = runner.setup.plan({"model.width": 512})
            [outcomes] = runner.execute([runner.jobs(wide, runner.seeds(2))])
    """

    def __init__(
        self,
        recipe: Recipe,
        out: Place | None = None,
        *,
        request: Mapping[str, Any],
        callbacks: Sequence[Callback] = (),
        workers: int | None = None,
        quiet: bool = False,
        cache: DataCache | None = None,
    ) -> None:
        counts = {f"cluster.{key}": getattr(recipe.cluster, key) for key in CLUSTER_COUNTS}
        at_least(1, workers=workers, **counts)
        self.out, self.request = None if out is None else Path(out), dict(request)
        self.callbacks, self.workers, self.quiet = callbacks, workers, quiet
        self.setup = StudySetup(recipe, cache or DataCache())

    def __enter__(self) -> Self:
        setup = self.setup
        self.folder = StudyFolder.claim(self.out, setup, self.request)
        self.path = self.folder.path
        with ExitStack() as held:
            held.enter_context(Run(self.path).locked())
            self.folder.save()
            self._executor = self._new_executor()
            held.callback(self._executor.shutdown)
            self._held = held.pop_all()
        again = " (continuing)" if self.folder.record["arms"] else ""
        self.say(f"{setup.baseline.name}: {self.request['verb']} in {self.path}{again}")
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._held:
            if error is None:
                self.folder.save(status="finished")
        if isinstance(error, Interrupted):
            raise Interrupted(error.number, str(self.path)) from None

    def seeds(self, count: int, start: int = 0) -> list[int]:
        return [(self.setup.baseline.seed + start + n) % 2**32 for n in range(count)]

    def place(self, plan: Plan, name: str | None = None) -> Path:
        """The folder of an arm's runs. Equal recipes get the same one, in any later call too."""
        difference = differences(plan.recipe, self.setup.baseline)
        name = name or folder_name(plan.label)
        return self.folder.arm(difference, name if difference else "baseline")

    def jobs(
        self,
        plan: Plan,
        seeds: Iterable[int],
        measure: Callable[[Run, DataCache], Any] | None = None,
        callbacks: Sequence[Callback] = (),
        job_type: str | None = None,
    ) -> list[Job]:
        """An arm's runs: seed by seed, and within a seed fold by fold.

        Guards (checks in training) watch the study's first seed, or all if any code is the user's.
        """
        jobs, folds = [], plan.recipe.data.folds
        has_own_code = bool(self.callbacks) or _names_own_code(plan.recipe)
        for seed in seeds:
            for fold in range(folds or 1):
                name = f"seed-{seed}-fold-{fold}" if folds else f"seed-{seed}"
                label = f"{plan.label} {name}"
                recipe = recipes.changed(plan.recipe, {"seed": seed, "data.fold": fold})
                recipe = self.grouped(recipe, job_type or plan.label, label)
                guards = has_own_code or seed == self.setup.baseline.seed
                jobs.append(Job(recipe, self.place(plan) / name, label, measure, callbacks, guards))
        return jobs

    def grouped(self, recipe: Recipe, job_type: str, name: str) -> Recipe:
        """The recipe, as a run of the study's W&B group."""
        group = recipe.wandb.group or self.folder.record["group"]
        job_type = job_type[-JOB_TYPE_LENGTH:]
        wandb = dataclasses.replace(recipe.wandb, group=group, job_type=job_type, name=name)
        return dataclasses.replace(recipe, wandb=wandb)

    def execute(self, jobs: Sequence[Sequence[Job]], brief: bool = False) -> list[list[Outcome]]:
        """Train the jobs side by side, and return their outcomes in the same lists.

        Jobs with the same folder are one run. With `brief`, no line is printed as each run ends.
        """
        self.folder.save()
        flat = [job for own in jobs for job in own]
        flat = [dataclasses.replace(j, callbacks=[*self.callbacks, *j.callbacks]) for j in flat]
        outcomes = iter(self._executor.run(flat, self.quiet, brief))
        return [[next(outcomes) for _ in own] for own in jobs]

    def say(self, text: str) -> None:
        if not self.quiet:
            print(text, file=sys.stderr, flush=True)

    def _new_executor(self) -> Executor:
        settings = self.setup.baseline.cluster
        if settings.executor == "pool":
            return Pool(self.workers, self.setup.filled_cache())
        from heldout.analysis.executors.cluster import Cluster

        return Cluster(settings, self.path)


def _names_own_code(recipe: Recipe) -> bool:
    paths = (value for key, value in recipes.flat(recipe).items() if key.endswith("class_path"))
    is_custom = any(not str(path).startswith("heldout.") for path in paths)
    return is_custom or bool(recipe.trainer.get("callbacks"))


def at_least(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < least:
            raise UserError(f"--{name} is {count}.\n  Give {least} or more.")
