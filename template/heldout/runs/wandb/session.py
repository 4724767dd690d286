"""Start a W&B run without a prompt, and keep W&B's failures from reaching the caller."""

import io
import netrc
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from heldout.config.schema import WandbSettings
from heldout.errors import UserError

PATIENCE_SECONDS = 20  # for a server that does not answer
PROJECT_LENGTH, NOT_IN_A_PROJECT = 128, "/\\#?%:,"  # W&B's rules for a project's name

Result = TypeVar("Result")


def start(settings: WandbSettings, root: Path, config: dict[str, Any], id: str | None) -> Any:
    """A new W&B run, or the continuation of the one with this `id`.

    If the server does not answer the run goes offline, and if that fails too it is disabled.
    """
    import wandb

    def init(chosen: Any) -> Any:
        online = chosen == "online"
        return wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT") or _project(root),
            entity=settings.entity,
            name=settings.name,
            group=settings.group,
            job_type=settings.job_type,
            tags=settings.tags or None,
            config=config,
            id=id,
            resume="allow" if id else None,  # offline too, or the upload replaces the first part
            allow_val_change=True,
            dir=os.environ.get("WANDB_DIR") or root,
            mode=chosen,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",  # what is printed may quote the data
                save_code=False,  # a patch of the working tree may hold it too
                init_timeout=_patience("WANDB_INIT_TIMEOUT"),
                finish_timeout=_patience("WANDB_FINISH_TIMEOUT"),
                x_disable_stats=not online,
                x_save_requirements=online,
            ),
        )

    chosen = mode()
    try:
        return init(chosen)
    except wandb.errors.UsageError as error:
        raise UserError(f"W&B refused its settings: {error}") from None
    except Exception as error:
        instead = "offline" if chosen == "online" else "disabled"
        warnings.warn(f"W&B is {instead} for this run: {reason(error)}", stacklevel=2)
        return init(instead)


def mode() -> str:
    """The mode that the user has set, else "online" with a login and "offline" without."""
    asked = os.environ.get("WANDB_MODE")
    chosen = asked or _user_settings().mode
    if chosen == "disabled":
        return "disabled"
    if chosen in ("offline", "dryrun"):
        return "offline"
    if chosen not in ("online", "run", "shared"):
        raise UserError(f"WANDB_MODE is {chosen!r}.\n  Set it to online, offline or disabled.")
    if logged_in():
        return "online"
    if asked:
        raise UserError(f"WANDB_MODE is {asked}, but nobody is logged in.\n  Run: wandb login")
    return "offline"


def logged_in() -> bool:
    """Whether the environment or `wandb login` has left a key. It makes no request."""
    settings = _user_settings()
    if settings.api_key or settings.identity_token_file:
        return True
    named = os.environ.get("NETRC")
    for file in [named] if named else ["~/.netrc", "~/_netrc"]:
        with suppress(OSError, netrc.NetrcParseError):
            logins = netrc.netrc(Path(file).expanduser())
            return bool(logins.authenticators(urlsplit(settings.base_url).netloc))
    return False


def is_online(run: Any) -> bool:
    return not (run.disabled or run.offline)


@contextmanager
def harmless() -> Iterator[None]:
    """Turn an error in the block into a warning."""
    try:
        yield
    except Exception as error:
        message = f"W&B failed ({type(error).__name__}); the run folder has it all."
        warnings.warn(message, stacklevel=1)


def attempt(what: str, request: Callable[[], Result]) -> Result | None:
    """The result of `request`. If it fails or takes too long, a warning and None.

    W&B's client retries some requests for days, so it runs in a thread that can be abandoned.
    """
    answer: Future[Result] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    try:
        with redirect_stderr(io.StringIO()):  # the caller says what was saved
            threading.Thread(target=ask, daemon=True).start()
            return answer.result(_patience("WANDB_INIT_TIMEOUT"))
    except Exception as error:
        warnings.warn(f"W&B did not take {what}: {reason(error)}", stacklevel=2)
        return None


def reason(error: Exception) -> str:
    """The error in one short line."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def _patience(variable: str) -> float:
    return float(os.environ.get(variable, PATIENCE_SECONDS))


def _user_settings() -> Any:
    import wandb

    settings = wandb.Settings(silent=True)
    settings.update_from_system_settings()  # what `wandb offline` and `wandb login --host` wrote
    settings.update_from_env_vars({name: value for name, value in os.environ.items() if value})
    return settings


def _project(root: Path) -> str:
    name = "".join("-" if letter in NOT_IN_A_PROJECT else letter for letter in root.name)
    return name[:PROJECT_LENGTH] or "heldout"
