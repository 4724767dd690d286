"""Log a run to Weights & Biases: never a prompt, never a row of data, never at the run's cost."""

import dataclasses
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.config.schema import Recipe, WandbSettings
from heldout.errors import UserError

PATIENCE_SECONDS = 20  # for a server that does not answer, at the start and at the end
PLAIN = ("status", "epochs", "best_epoch", "looks", "metric", "monitor", "val_fingerprint")

Reference = dict[str, Any]
_used_ids: set[str] = set()  # two trainings in one W&B run would overwrite each other's scores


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

    theirs, earlier = wandb.run, earlier or {}
    if theirs and (theirs.id == earlier.get("id") or not (earlier or theirs.id in _used_ids)):
        run = theirs
        run.config.update(config, allow_val_change=True)
    else:
        run = _start(settings, root, config, earlier)
    _used_ids.add(run.id)
    run.define_metric("*", step_metric="trainer/global_step")
    failed = True
    try:
        yield run
        failed = False
    finally:
        with harmless():
            if run is not theirs:
                run.finish(exit_code=int(failed))


def detach() -> None:
    """In a study's worker: the open run, or the one that an agent has named, is the parent's."""
    import wandb

    wandb.run = None
    for name in ("RUN_ID", "RESUME", "SWEEP_ID", "SWEEP_PARAM_PATH", "SERVICE"):
        os.environ.pop(f"WANDB_{name}", None)


@contextmanager
def harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(
            f"W&B failed ({type(error).__name__}); the run folder has it all.", stacklevel=1
        )


def named(recipe: Recipe, folder: Path) -> WandbSettings:
    given, loggers = recipe.wandb, recipe.trainer.get("logger")
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        # A WandbLogger in the recipe is this run's, so its project and name hold.
        if isinstance(logger, dict) and logger["class_path"].endswith("WandbLogger"):
            arguments = logger.get("init_args", {})
            given = dataclasses.replace(
                given, **{k: arguments[k] for k in vars(given) if k in arguments}
            )
    name, group = given.name or folder.resolve().name, given.group or recipe.name
    return dataclasses.replace(given, name=name, group=group)


def config_of(recipe: Recipe) -> dict[str, Any]:
    """Nested, as W&B asks. Its runs table joins the levels as flags do: `model.width`."""
    config: dict[str, Any] = {}
    for key, value in recipes.flat(recipe).items():
        *groups, name = key.split(".")
        reduce(lambda tree, group: tree.setdefault(group, {}), groups, config)[name] = value
    return config


def reference(run: Any) -> Reference:
    """What finds this W&B run again."""
    if run.disabled:
        return {}
    url = None if run.offline else run.url
    return {"id": run.id, "project": run.project, "entity": run.entity or None, "url": url}


def summarize(run: Any, summary: dict[str, Any]) -> None:
    with harmless():
        run.summary.update(flat_scores(summary))


def flat_scores(summary: dict[str, Any]) -> dict[str, Any]:
    """The best epoch's scores under the keys of the curves, for the runs table."""
    groups = ("train", "val", "gap", "trivial", "test", "test_trivial", "cost")
    flat = {f"{group}/{k}": v for group in groups for k, v in (summary.get(group) or {}).items()}
    flat |= {key: summary[key] for key in PLAIN if key in summary}
    for split, intervals in summary.get("intervals", {}).items():
        for name, (low, high) in intervals.items():
            flat |= {f"interval/{split}/{name}_low": low, f"interval/{split}/{name}_high": high}
    if threshold := summary.get("threshold"):
        flat["threshold"] = threshold["value"]
    # The ids alone: a finding's message may quote the data.
    return flat | {"findings": sorted({finding["check"] for finding in summary["findings"]})}


def _start(settings: WandbSettings, root: Path, config: dict[str, Any], earlier: Reference) -> Any:
    import wandb

    project = earlier.get("project") or settings.project or os.environ.get("WANDB_PROJECT")
    id = earlier.get("id") or os.environ.get("WANDB_RUN_ID")
    if not earlier and id in _used_ids:
        id = secrets.token_hex(4)

    def start(mode: Any) -> Any:
        online = mode == "online"
        return wandb.init(
            project=project or _project(root),
            entity=earlier.get("entity") or settings.entity,
            name=settings.name,
            group=settings.group,
            job_type=settings.job_type,
            tags=settings.tags or None,
            config=config,
            id=id,
            resume="allow" if id else None,  # offline too, or the upload replaces the first part
            allow_val_change=True,
            dir=os.environ.get("WANDB_DIR") or root,
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",  # what is printed may quote the data
                save_code=False,  # a patch of the working tree may hold it too
                init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", PATIENCE_SECONDS)),
                finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", PATIENCE_SECONDS)),
                x_disable_stats=not online,
                x_save_requirements=online,
            ),
        )

    chosen = mode()
    try:
        return start(chosen)
    except wandb.errors.UsageError as error:
        raise UserError(f"W&B refused its settings: {error}") from None
    except Exception as error:
        instead = "offline" if chosen == "online" else "disabled"
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        warnings.warn(f"W&B is {instead} for this run: {reason}", stacklevel=2)
        return start(instead)


def mode() -> str:
    asked = os.environ.get("WANDB_MODE")
    chosen = asked or _user_settings().mode
    if chosen in ("offline", "dryrun", "disabled"):
        return "disabled" if chosen == "disabled" else "offline"
    if chosen not in ("online", "run", "shared"):
        raise UserError(f"WANDB_MODE is {chosen!r}.\n  Set it to online, offline or disabled.")
    if logged_in():
        return "online"
    if asked:
        raise UserError(f"WANDB_MODE is {asked}, but nobody is logged in.\n  Run: wandb login")
    return "offline"


def logged_in() -> bool:
    """Answered from this machine's files and variables, with no request and no prompt."""
    from wandb.sdk.lib import wbauth

    settings = _user_settings()
    host = settings.base_url
    given = settings.api_key or settings.identity_token_file
    return bool(given or wbauth.session_credentials(host=host) or wbauth.read_netrc_auth(host=host))


def _user_settings() -> Any:
    import wandb

    settings = wandb.Settings(silent=True)
    settings.update_from_system_settings()  # what `wandb offline` and `wandb login --host` wrote
    settings.update_from_env_vars({k: v for k, v in os.environ.items() if v})
    return settings


def _project(root: Path) -> str:
    return "".join("-" if c in "/\\#?%:," else c for c in root.name)[:128] or "heldout"
