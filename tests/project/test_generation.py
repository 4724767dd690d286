import runpy
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.project.generating import ROOT, cookiecutter, dependency, generate, run

NESTED, DIRECT = [], ["--directory=template"]


def head(repository):
    return run("git", "rev-parse", "HEAD", cwd=repository).stdout.strip()


@pytest.mark.parametrize("form", [NESTED, DIRECT])
@pytest.mark.parametrize("as_url", [False, True])
def test_the_project_depends_on_the_source_and_commit_it_came_from(repository, form, as_url):
    source = Path("a copy.git").absolute()  # its own remote is not where the project came from
    run("git", "clone", repository, source)
    typed = source.as_uri().replace("%20", " ") if as_url else source.name
    project = generate(typed, "--no-input", *form)
    url = source.as_uri().replace("file://", "git+file://localhost")
    assert dependency(project) == f"heldout @ {url}@{head(repository)}"
    assert len([file for file in project.rglob("*") if file.is_file()]) == 12


@pytest.mark.parametrize(("form", "menu"), [(NESTED, "\n"), (DIRECT, "")])
def test_answers_can_be_typed(repository, form, menu):
    project = generate(repository, *form, input=f"{menu}Help desk\n3\ntickets\n2\n")
    assert project.name == "help_desk"
    assert dependency(project).startswith("heldout[text] @ git+")
    assert 'project: "tickets"' in (project / "recipes/baseline.yaml").read_text()
    assert "Apache License" in (project / "LICENSE").read_text()


def test_quotes_and_accents_stay_text(repository):
    name = 'Zoë\'s "café" \\ $(model) #1 🙂'
    answers = [f"project_name={name}", 'wandb_project=it\'s "é": a/b']
    project = generate(repository, "--no-input", *answers)
    assert project.name == "zoes_cafe_model_1"
    pyproject = tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))
    assert pyproject["project"]["description"] == name
    recipe = yaml.safe_load((project / "recipes/baseline.yaml").read_bytes())
    assert recipe["wandb"]["project"] == 'it\'s "é"- a-b'


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, "not a valid") for name in ["3d", "class", "", "../.."]),
        *((name, "shadow") for name in ["Heldout", "heldout-callbacks", "torch", "json"]),
    ],
)
def test_a_bad_name_is_refused_and_leaves_nothing(repository, name, reason):
    done = cookiecutter(repository, "--no-input", f"project_name={name}", check=False)
    assert done.returncode != 0
    assert reason in done.stdout
    assert "Traceback" not in done.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize("form", [NESTED, DIRECT])
def test_credentials_are_not_copied(repository, form, monkeypatch):
    url = "https://me:s3cret@example.invalid/lab/heldout.git"
    # git reads the local repository in place of that URL, and may use no other protocol.
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{repository.as_uri()}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", url)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    project = generate(url, "--no-input", *form)
    pin = f"git+https://example.invalid/lab/heldout.git@{head(repository)}"
    assert dependency(project) == f"heldout @ {pin}"
    assert not any(b"s3cret" in file.read_bytes() for file in project.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        ("https://token@host/a.git", "https://host/a.git"),
        ("https://me:p@ss@host:8443/a.git?private_token=x", "https://host:8443/a.git"),
        ("git@host:lab/a.git", "ssh://git@host/lab/a.git"),
        ("ssh://git:secret@host:2222/a.git", "ssh://git@host:2222/a.git"),
        ("/srv/git/a b.git", "file://localhost/srv/git/a%20b.git"),
    ],
)
def test_remotes_are_spelt_for_pip(remote, expected):
    assert runpy.run_path(ROOT / "template/heldout_jinja.py")["pip_url"](remote) == expected


def test_a_source_without_git_is_named_by_its_folder(repository):
    source = Path("unpacked").absolute()
    shutil.copytree(repository, source, ignore=shutil.ignore_patterns(".git"))
    assert dependency(generate(source, "--no-input")) == f"heldout @ {source.as_uri()}"


def test_the_make_targets_and_library_versions_are_ours(repository):
    project = generate(repository, "--no-input")
    assert run("make", "help", cwd=project).stdout == run("make", "help", cwd=repository).stdout
    assert (project / "constraints.txt").read_text() == (ROOT / "constraints.txt").read_text()
