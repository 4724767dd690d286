"""What the project template needs beyond Jinja. It runs in cookiecutter, without heldout."""

import json
import keyword
import re
import subprocess
import sys
import unicodedata
from pathlib import Path
from urllib.parse import quote, urlsplit

import click
from cookiecutter.config import get_user_config
from cookiecutter.exceptions import FailedHookException
from cookiecutter.repository import is_repo_url
from jinja2 import Environment
from jinja2.ext import Extension

# Our packages, the project's own folders, and libraries imported under another name than pip's.
TAKEN = {"heldout", "heldout_callbacks", "recipes", "runs", "splits", "tests", "sklearn", "yaml"}


class Heldout(Extension):
    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        environment.filters.update(package_name=package_name, quoted=quoted, wandb_name=wandb_name)
        environment.globals.update(
            heldout_file=heldout_file,
            heldout_source=heldout_source,
            starter=starter,
            store_of_clones=store_of_clones,
        )


def package_name(project: str) -> str:
    """`Zoë's churn model` gives `zoes_churn_model`. A refusal comes before anything is written."""
    letters = unicodedata.normalize("NFKD", project.casefold()).encode("ascii", "ignore").decode()
    name = "_".join(re.findall("[a-z0-9]+", letters.replace("'", "")))
    constraints = (Path(__file__).parents[1] / "constraints.txt").read_text(encoding="utf-8")
    installed = re.findall(r"^[\w-]+", constraints.lower(), re.MULTILINE)
    if not name.isidentifier() or keyword.iskeyword(name):
        problem = "is not a valid Python package name. Start with a letter, and avoid keywords"
    elif name in {*TAKEN, *sys.stdlib_module_names, *(n.replace("-", "_") for n in installed)}:
        problem = f"would shadow another of that name. Choose another, such as 'my {name}'"
    else:
        return name
    # cookiecutter prints this exception without a traceback.
    raise FailedHookException(f"project_name {project!r} gives {name!r}, which {problem}.")


def quoted(text: str) -> str:
    """A string literal that is right in both TOML and YAML."""
    return json.dumps(text, ensure_ascii=False)


def wandb_name(text: str) -> str:
    return re.sub(r"[/\\#?%:]", "-", text)[:128]  # W&B refuses these, and longer names


def heldout_file(name: str, **variables: str) -> str:
    """A file of the repository, with other defaults for these make `variables`."""
    text = (_repository() / name).read_text(encoding="utf-8")
    for variable, value in variables.items():
        text = re.sub(rf"^{variable} \?= .*", f"{variable} ?= {value}", text, flags=re.MULTILINE)
    return text


def starter(task: str, name: str) -> str:
    """A Python file that a new project starts with: the task's own, or else the shared one."""
    folder = _repository() / "template/starters"
    own = folder / task / name
    return (own if own.exists() else folder / name).read_text(encoding="utf-8")


def heldout_source(template: str, clones: str) -> str:
    """Where pip finds the very commit that is generating this project."""
    root = _repository()
    if not (root / ".git").exists():
        _note(f"{root} is no git checkout, so the project depends on that folder as it is.")
        return root.as_uri()
    if _git("status", "--porcelain", "--untracked-files=no"):
        _note(f"the project depends on the last commit of {root}, without its later edits.")
    # Without --directory, `template` is a path even if a URL was typed.
    cloned = is_repo_url(template) or root.parent == Path(clones)
    url = _git("config", "remote.origin.url") if cloned else str(root)
    return f"git+{pip_url(url)}@{_git('rev-parse', 'HEAD')}"


def store_of_clones() -> str:
    """Where cookiecutter puts the repositories that it fetches."""
    command = click.get_current_context(silent=True)
    options = command.params if command else {}
    config = get_user_config(options.get("config_file"), options.get("default_config", False))
    return str(Path(config["cookiecutters_dir"]).resolve())


def pip_url(remote: str) -> str:
    """A git remote as pip spells it, without credentials."""
    if Path(remote).is_absolute():
        remote = Path(remote).as_uri()
    elif "://" not in remote:  # git@host:path
        remote = "ssh://" + re.sub(":/?", "/", remote, count=1)
    url = urlsplit(remote)
    scheme, host = url.scheme.removeprefix("git+"), url.netloc.rpartition("@")[2]
    # Over HTTP, a user name on its own is a token. SSH needs its user, which is no secret.
    user = f"{url.username}@" if scheme == "ssh" and url.username else ""
    # The pip that comes with Python 3.11 rejects a git URL that has no host.
    return f"{scheme}://{user}{host or 'localhost'}{quote(url.path, safe='/%')}"


def _repository() -> Path:
    # cookiecutter renders files from within the project's template. `__file__` would name another
    # checkout where that one is installed for development.
    return Path.cwd().parents[1]


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], text=True).strip()


def _note(message: str) -> None:
    click.echo(f"note: {message}", err=True)
