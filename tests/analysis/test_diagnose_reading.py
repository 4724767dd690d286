"""The reading and the plan, on evidence that is drawn at random with known skills."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from heldout import recipe as recipes
from heldout.analysis.diagnose import evidence as arm
from heldout.analysis.diagnose.changes import Changes
from heldout.analysis.diagnose.details import doubts
from heldout.analysis.diagnose.plan import plan
from heldout.analysis.diagnose.reading import causes
from heldout.reports.terminal import command
from heldout.scoring import stats
from heldout.scoring.metrics import mean

ANATOMY = {
    **{key: {} for key in ("frozen", "unmoved", "gradients")},
    "lr": 3e-3,
    "usual_lr": 3e-3,
    "parameters": 100,
    "narrowest": 64,
    "dead": 0.4,
    "saturated": 0.0,
    "largest": 1.0,
    "clones": [],
    "mixes_rows": False,
}


def drawn(arms, rows=600, seed=0, split="random", **more):
    """A regression. `arms` has each one's skill on training, reserved and validation rows."""
    targets, noise = np.random.default_rng(seed).normal(size=(2, 3, rows))

    def losses(skills):
        found = {}
        for name, y, luck, skill in zip(arm.SPLITS, targets, noise, skills, strict=True):
            errors = ((1 - skill) * y + np.sqrt(skill * (1 - skill)) * luck) ** 2
            found[name] = stats.jackknife(lambda w, e=errors: mean(e, w), np.arange(rows) % 64)
        return found

    def trained(name):
        skills = {split: 1 - values for split, values in losses(arms[name]).items()}
        fit = {"kept": skills, "last": skills, "steps": 800, "best_step": 800}
        return {"change": {name.replace(" ", "_"): 1}, "fits": [fit], "error": None}

    attempts = [{"scale": 1, "losses": [1.0, 0.05], "memorized": True, "dead": 0.4}]
    baseline = {"metric": "r2", "trivial": 0, "perfect": 1, "relabelled": []}
    baseline |= {"shuffled_loss": {}, "recomputed_loss": {}}
    return {
        "split": split,
        "rows": dict.fromkeys(arm.SPLITS, rows),
        "audited": True,
        "regularized": True,
        "findings": [],
        "association": 0.005,
        "subgroups": [],
        "baseline": baseline | {"loss": losses(arms[arm.BASELINE])},
        "memorizing": {"rows": 16, "attempts": attempts, "anatomy": ANATOMY},
        "arms": {name: trained(name) for name in arms},
        **more,
    }


def named(evidence):
    return [each.cause for each in causes(evidence)]


def even(skill):
    return skill, skill, skill


@pytest.mark.parametrize("skill", [0.15, 0.5, 0.97])
@pytest.mark.parametrize("rows", [40, 600])
def test_an_error_that_nothing_removes_is_seldom_a_cause(skill, rows):
    arms = dict.fromkeys((arm.BASELINE, arm.CAPACITY), even(skill))
    assert sum(bool(causes(drawn(arms, rows, seed, "given"))) for seed in range(100)) <= 7


def test_the_reserved_rows_tell_shift_from_overfitting():
    assert named(drawn({arm.BASELINE: (0.95, 0.93, 0.4)}, split="time")) == ["shift"]
    assert named(drawn({arm.BASELINE: (0.95, 0.4, 0.4)}, split="time")) == ["overfitting"]


def test_the_larger_cause_comes_first():
    both = ["shift", "overfitting"]
    assert named(drawn({arm.BASELINE: (0.99, 0.6, 0.05)}, 2000, split="given")) == both
    assert named(drawn({arm.BASELINE: (0.99, 0.4, 0.15)}, 2000, split="given")) == both[::-1]


def test_a_decline_that_early_stopping_prevents_counts_only_without_regularization():
    evidence = drawn({arm.BASELINE: (0.52, 0.5, 0.5), "later": (0.99, 0.2, 0.2)})
    later = evidence["arms"].pop("later")["fits"][0]
    evidence["arms"][arm.BASELINE]["fits"][0]["last"] = later["last"]
    assert named(evidence) == []
    assert named({**evidence, "regularized": False}) == ["overfitting"]


def test_a_low_score_is_underfitting_only_if_something_does_better():
    assert named(drawn({arm.BASELINE: even(0.3), arm.CAPACITY: even(0.31)})) == []
    (cause,) = causes(drawn({arm.BASELINE: even(0.3), arm.CAPACITY: even(0.8)}))
    assert (cause.cause, cause.change) == ("underfitting", {"more_capacity": 1})


def test_a_baseline_that_blows_up_on_a_few_rows_is_beaten():
    evidence = drawn({arm.BASELINE: even(0.1), arm.LOWER_RATE: even(0.8)})
    for values in evidence["arms"][arm.BASELINE]["fits"][0]["kept"].values():
        values[0] = -1e5
    assert named(evidence) == ["optimization"]


def test_memorized_noise_is_no_signal_unless_some_model_finds_one():
    arms = {arm.BASELINE: (0.9, 0, 0)}
    assert named(drawn(arms, association=0.5)) == ["no_signal"]
    assert named(drawn({**arms, arm.ALL_DATA: even(0.5)}, association=0.5)) == ["overfitting"]


def test_few_rows_are_said_to_be_too_few():
    assert doubts(drawn({arm.BASELINE: even(0.5)})) == []
    assert any("too few" in doubt for doubt in doubts(drawn({arm.BASELINE: even(0.3)}, rows=8)))


def test_a_suspected_leak_comes_before_overfitting_but_after_shift():
    leak = {"check": "x", "kind": "leakage", "severity": "warning", "where": "", "message": "m"}
    leak |= {"fix": "drop it", "remedy": {"data.drop": ["it's paid"]}}
    found = causes(drawn({arm.BASELINE: (0.95, 0.4, 0.4)}, findings=[leak]))
    assert [each.cause for each in found] == ["leakage", "overfitting"]
    assert found[0].change == leak["remedy"]
    later = drawn({arm.BASELINE: (0.95, 0.95, 0.4)}, split="time", findings=[leak])
    assert named(later) == ["shift", "leakage"]


@pytest.mark.parametrize(
    ("truth", "trained"),
    [
        ({arm.TREES: even(0.3)}, []),
        ({arm.TREES: even(0.8), arm.CAPACITY: even(0.8)}, [arm.CAPACITY]),
        ({arm.TREES: even(0.8), arm.LOOSER: even(0.8)}, [arm.CAPACITY, arm.LOOSER]),
        ({arm.TOGETHER: even(0.8), arm.CAPACITY: even(0.8)}, [arm.TOGETHER, arm.CAPACITY]),
    ],
)
def test_the_plan_ends_when_the_evidence_is_decisive(truth, trained):
    every = drawn(dict.fromkeys((arm.BASELINE, arm.CAPACITY), even(0.3)) | truth)
    known = {
        name: each for name, each in every["arms"].items() if name in (arm.BASELINE, arm.TREES)
    }
    evidence, tried = every | {"arms": known}, []
    for name, _ in plan(evidence, Changes(recipes.load(["table"])), 25):
        known[name] = every["arms"][name]
        tried.append(name)
    assert tried == trained


def test_under_make_the_next_command_is_a_make_command(monkeypatch):
    monkeypatch.setenv("MAKELEVEL", "1")
    words = shlex.split(command("diagnose", Path("a b.yaml"), ["--data.drop=$x"]))
    assert words == ["make", "diagnose", "RECIPE='a b.yaml'", "ARGS='--data.drop=$$x'"]
