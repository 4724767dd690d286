"""Log a run to Weights & Biases. It never prompts, sends no row of data, and cannot fail a run."""

import dataclasses
import os
import secrets
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.config.schema import Recipe, WandbSettings
from heldout.reports import terminal
from heldout.runs.store.folder import Run
from heldout.runs.wandb import names, session
from heldout.runs.wandb.session import harmless as harmless
from heldout.runs.wandb.session import mode as mode

Reference = dict[str, Any]
_used_ids: set[str] = set()  # two trainings in one W&B run would overwrite each other's scores
_is_worker = False  # of a study, which draws the charts and saves the view once for all its runs


@contextmanager
def tracked(
    settings: WandbSettings, root: Path, config: dict[str, Any], earlier: Reference | None = None
) -> Iterator[Any]:
    """A W&B run to log to.

    With the `reference` of an `earlier` one, it continues that. Else it is the run that the user
    has opened, as a sweep function does, which is theirs to finish. Else it is a new one.
    """
    # Else wandb-core reports its own errors over the network, even for an offline run.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    opened: Any = wandb.run
    if earlier:
        joins = opened is not None and opened.id == earlier["id"]
    else:
        joins = opened is not None and opened.id not in _used_ids
    config = config | {names.ARM: _arm(settings)}
    if joins:
        tracker = opened
        tracker.config.update(config, allow_val_change=True)
    else:
        tracker = _start(settings, root, config, earlier)
    _used_ids.add(tracker.id)
    tracker.define_metric("*", step_metric=names.STEP)
    failed = True
    try:
        yield tracker
        failed = False
    finally:
        if not joins:
            _finish(tracker, failed)


def detach() -> None:
    """Keep a study's worker out of its parent's W&B run, whether open or named by an agent."""
    global _is_worker
    import wandb

    _is_worker = True
    if wandb.run is not None:
        _used_ids.add(wandb.run.id)
    for name in ("RUN_ID", "RESUME", "SWEEP_ID", "SWEEP_PARAM_PATH", "SERVICE"):
        os.environ.pop(f"WANDB_{name}", None)


def named(recipe: Recipe, folder: Path) -> WandbSettings:
    """The recipe's `wandb.*` keys, with a name and a group filled in."""
    given, loggers = recipe.wandb, recipe.trainer.get("logger")
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        # A WandbLogger in the recipe is this run's, so its project and name hold.
        if isinstance(logger, dict) and logger["class_path"].endswith("WandbLogger"):
            arguments = logger.get("init_args", {})
            shared = {key: arguments[key] for key in vars(given) if key in arguments}
            given = dataclasses.replace(given, **shared)
    name, group = given.name or folder.resolve().name, given.group or recipe.name
    return dataclasses.replace(given, name=name, group=group)


def config_of(recipe: Recipe) -> dict[str, Any]:
    """The recipe as a nested W&B config. The runs table shows its keys as in `model.width`."""
    config: dict[str, Any] = {}
    for key, value in recipes.flat(recipe).items():
        *groups, name = key.split(".")
        level = config
        for group in groups:
            level = level.setdefault(group, {})
        level[name] = value
    return config


def reference(tracker: Any) -> Reference:
    """What finds this W&B run again."""
    if tracker.disabled:
        return {}
    url = None if tracker.offline else tracker.url
    entity = tracker.entity or None
    return {"id": tracker.id, "project": tracker.project, "entity": entity, "url": url}


def describe_optimizers(tracker: Any, optimizers: Sequence[Any], schedules: Sequence[Any]) -> None:
    """Put what the optimizers themselves hold into the config, as `optimizers.0.lr` and so on.

    `schedules` are the Trainer's `lr_scheduler_configs`.
    """
    described = {}
    with harmless():
        for number, optimizer in enumerate(optimizers):
            groups = optimizer.param_groups
            # A scheduler has already moved `lr`, and keeps the rate it started from.
            rates = [group.get("max_lr", group.get("initial_lr", group["lr"])) for group in groups]
            decays = [group.get("weight_decay", 0) for group in groups]
            schedulers = [each.scheduler for each in schedules]
            own = [type(each).__name__ for each in schedulers if each.optimizer is optimizer]
            described[str(number)] = {
                "name": type(optimizer).__name__,
                "lr": _one_or_all(rates),
                "weight_decay": _one_or_all(decays),
                "schedule": ", ".join(own) or None,
            }
        tracker.config.update({"optimizers": described}, allow_val_change=True)


def summarize(tracker: Any, summary: dict[str, Any]) -> None:
    """Show the best epoch's scores in the runs table."""
    with harmless():
        tracker.summary.update(names.for_job_type(tracker.job_type, names.flat_summary(summary)))


def conclude(tracker: Any, summary: dict[str, Any], run: Run, recipe: Recipe) -> None:
    """Send the summary after a fit or `final`, and a finished run's charts and artifacts."""
    summarize(tracker, summary)
    if tracker.disabled or summary["status"] != "finished":
        return
    from heldout.runs.wandb import charts, lineage

    with harmless():
        if recipe.wandb.checkpoint and tracker.job_type != names.TRIAL:
            lineage.upload_checkpoint(tracker, run)
        if _is_worker:
            return
        drawn = {} if "test" in summary else charts.of_run(run, recipe.wandb.class_names)
        if drawn:
            tracker.log(drawn)
        session.attempt("the run's lineage", lambda: lineage.link(tracker, run, recipe, summary))
        if summary["val"]:
            offer_workspace(tracker, run.root, summary["metric"], run.history[-1])


def offer_workspace(tracker: Any, root: Path, metric: str, logged: Collection[str]) -> None:
    """If this is the first online run of its project, save a view and print its address."""
    from heldout.runs.wandb import workspace

    if not session.is_online(tracker):
        return
    url = workspace.save_once(tracker, root, metric, logged)
    if url:
        terminal.say(f"W&B workspace: {url}")


def _start(
    settings: WandbSettings, root: Path, config: dict[str, Any], earlier: Reference | None
) -> Any:
    if earlier:
        project = earlier.get("project") or settings.project
        entity = earlier.get("entity") or settings.entity
        settings = dataclasses.replace(settings, project=project, entity=entity)
        return session.start(settings, root, config, earlier["id"])
    id = os.environ.get("WANDB_RUN_ID")  # as `wandb agent` sets it
    return session.start(settings, root, config, secrets.token_hex(4) if id in _used_ids else id)


def _finish(tracker: Any, failed: bool) -> None:
    def finish() -> None:
        with harmless():
            tracker.finish(exit_code=int(failed))

    if _is_worker and session.is_online(tracker) and not failed:
        # The last upload can take longer than a small run. The worker waits for it as it leaves.
        threading.Thread(target=finish).start()
    else:
        finish()


def _arm(settings: WandbSettings) -> str | None:
    """A run on its own is an arm of its own. A study's runs have their arm as their job type."""
    if settings.job_type in ("train", "refit"):
        return settings.name
    return f"{settings.job_type} ({settings.group})"


def _one_or_all(values: Sequence[Any]) -> float | list[float]:
    distinct = sorted({float(value) for value in values})
    return distinct[0] if len(distinct) == 1 else distinct
