"""Log a run to Weights & Biases, without prompting and without sending any row of data.

Invalid W&B settings are an error at the start. If W&B itself fails, the run goes on with a warning.
Here, `tracker` is a `wandb.Run`, `run` is heldout's run folder, and `root` is the project's folder.
"""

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
# Whether this process is a study's worker. A worker sends no charts and saves no workspace view,
# because the study does that once for all its runs.
_is_worker = False


@contextmanager
def tracked(
    settings: WandbSettings, root: Path, config: dict[str, Any], earlier: Reference | None = None
) -> Iterator[Any]:
    """Yield a W&B run to log to, with `config` added to its config.

    If `earlier` is given, as `reference` returned it, that W&B run is continued. Otherwise, a run
    that the user has opened, as a sweep function does, is used unless heldout has already logged
    to it. Failing that, a new run is started. On exit the run is finished, unless it was already
    open on entry.
    """
    # Without this, wandb-core reports its own errors over the network, even for an offline run.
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
    """Mark this process as a study's worker, and keep it from logging to its parent's W&B run.

    That run may be open in this process, or named in the environment by `wandb agent`.
    """
    global _is_worker
    import wandb

    _is_worker = True
    if wandb.run is not None:
        _used_ids.add(wandb.run.id)
    for name in ("RUN_ID", "RESUME", "SWEEP_ID", "SWEEP_PARAM_PATH", "SERVICE"):
        os.environ.pop(f"WANDB_{name}", None)


def named(recipe: Recipe, folder: Path) -> WandbSettings:
    """Return the recipe's `wandb.*` settings, with a name and a group filled in.

    The name defaults to that of `folder`, and the group to the recipe's name.
    """
    given, loggers = recipe.wandb, recipe.trainer.get("logger")
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        # A WandbLogger in the recipe logs to this same run, so its arguments override `wandb.*`.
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
    """Return what `tracked` needs to continue this W&B run, and its URL. Empty if W&B is off."""
    if tracker.disabled:
        return {}
    url = None if tracker.offline else tracker.url
    entity = tracker.entity or None
    return {"id": tracker.id, "project": tracker.project, "entity": entity, "url": url}


def describe_optimizers(tracker: Any, optimizers: Sequence[Any], schedules: Sequence[Any]) -> None:
    """Add each optimizer's class, learning rate, weight decay and scheduler to the W&B config.

    They are read from the optimizer itself, and appear as `optimizers.0.lr` and so on.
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
        # A summary with test scores comes from `final`, and the fit has already sent the charts.
        drawn = {} if "test" in summary else charts.of_run(run, recipe.wandb.class_names)
        if drawn:
            tracker.log(drawn)
        session.attempt("the run's lineage", lambda: lineage.link(tracker, run, recipe, summary))
        if summary["val"]:
            offer_workspace(tracker, run.root, summary["metric"], run.history[-1])


def offer_workspace(tracker: Any, root: Path, metric: str, logged: Collection[str]) -> None:
    """If this is the first online run of its project, save a workspace view and print its URL.

    `metric` is the run's main metric, and `logged` holds the names of all that it logged.
    """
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
        # The last upload can take longer than a small run, so the next run starts meanwhile.
        # The thread is not a daemon, so the worker waits for it before it exits.
        threading.Thread(target=finish).start()
    else:
        finish()


def _arm(settings: WandbSettings) -> str | None:
    """Return the label by which W&B's charts group this run with its repeats.

    An arm is one of the configurations that a study compares, and its runs have its label as their
    job type. A run outside a study is labelled with its own name.
    """
    if settings.job_type in ("train", "refit"):
        return settings.name
    return f"{settings.job_type} ({settings.group})"


def _one_or_all(values: Sequence[Any]) -> float | list[float]:
    distinct = sorted({float(value) for value in values})
    return distinct[0] if len(distinct) == 1 else distinct
