"""Log a run to Weights & Biases: never a prompt, never a row of data, never at the run's cost."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heldout import recipe as recipes
from heldout.config.schema import Recipe, WandbSettings
from heldout.errors import UserError

PATIENCE_SECONDS = 20  # for a server that does not answer, at the start and at the end
PLAIN = ("status", "epochs", "best_epoch", "looks", "metric", "monitor", "val_fingerprint")


@contextmanager
def tracked(
    settings: WandbSettings, root: Path, config: dict[str, Any], id: str | None = None
) -> Iterator[Any]:
    """A W&B run that is finished on leaving. With the `id` of an earlier one, it continues that."""
    run = _start(settings, root, config, id)
    run.define_metric("*", step_metric="trainer/global_step")
    failed = True
    try:
        yield run
        failed = False
    finally:
        with harmless():
            run.finish(exit_code=int(failed))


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
    """Flat keys, as typed in flags, so that each is a column of the runs table."""
    return recipes.flatten(recipes.to_tree(recipe))


def reference(run: Any) -> dict[str, Any]:
    """What finds this W&B run again."""
    if run.disabled:
        return {}
    return {"id": run.id, "project": run.project, "url": None if run.offline else run.url}


def summarize(run: Any, summary: dict[str, Any]) -> None:
    with harmless():
        run.summary.update(flat_scores(summary))


def flat_scores(summary: dict[str, Any]) -> dict[str, Any]:
    """The best epoch's scores under the keys of the curves, for the runs table."""
    groups = ("train", "val", "gap", "trivial", "test", "cost")
    flat = {f"{group}/{k}": v for group in groups for k, v in (summary.get(group) or {}).items()}
    flat |= {key: summary[key] for key in PLAIN if key in summary}
    # The ids alone: a finding's message may quote the data.
    return flat | {"findings": sorted({finding["check"] for finding in summary["findings"]})}


def _start(settings: WandbSettings, root: Path, config: dict[str, Any], id: str | None) -> Any:
    # Else wandb-core reports its own errors over the network, even for an offline run.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def start(mode: Any) -> Any:
        online = mode == "online"
        return wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT") or _project(root),
            entity=settings.entity,
            name=settings.name,
            group=settings.group,
            job_type=settings.job_type,
            tags=settings.tags or None,
            config=config,
            id=id,
            resume="allow" if online else None,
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
