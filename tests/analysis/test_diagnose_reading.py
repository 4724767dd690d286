"""The reading, on evidence that is drawn at random with known skills."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from heldout.analysis.diagnose import evidence as arm
from heldout.analysis.diagnose.details import doubts
from heldout.analysis.diagnose.estimates import ratio
from heldout.analysis.diagnose.reading import causes
from heldout.reports.diagnosis import command

ANATOMY = {
    **{key: {} for key in ("frozen", "no_gradient", "no_optimizer", "gradients")},
    "parameters": 100,
    "narrowest": 64,
    "dead": 0.4,
    "saturated": 0.0,
    "clones": [],
    "squashed": None,
    "mixes_rows": False,
}


def drawn(arms, rows=600, seed=0, split="random", memorizes=True, site=None, **more):
    """A regression. `arms` has each one's skill on training, reserved and validation rows.

    `site` is the spread of the targets in a fifth of the rows, and the factor on their errors.
    """
    random = np.random.default_rng(seed)
    inside = np.arange(rows) < rows // 5
    spread, factor = (np.where(inside, each, 1) for each in site or (1, 1))
    targets, noise = random.normal(size=(2, 3, rows)) * spread
    samples = {
        name: {
            "blocks": (np.arange(rows) % 64).tolist(),
            "targets": y.tolist(),
            "trivial": (y**2).tolist(),
            "levels": {"site": np.where(inside, "c", "a").tolist()},
        }
        for name, y in zip(arm.SPLITS, targets, strict=True)
    }

    def fit(skills):
        errors, scores = {}, {}
        for name, y, luck, skill in zip(arm.SPLITS, targets, noise, skills, strict=True):
            missed = (1 - skill) * y + np.sqrt(skill * (1 - skill)) * luck
            errors[name] = (missed**2 * factor).tolist()
            scores[name] = {"r2": 1 - sum(errors[name]) / (y @ y)}
        scored = {"errors": errors, "scores": scores, "fitted": scores["train"]["r2"]}
        return {"kept": scored, "last": scored}

    attempts = [{"lr": 1e-5, "losses": [1.0, 0.5], "memorized": memorizes, "dead": 0.4}]
    attempts += [{**attempts[0], "lr": 3e-3, "memorized": True}] * (not memorizes)
    return {
        "task": "regression",
        "labels": [],
        "scale": 1.0,
        "metric": "r2",
        "split": split,
        "subgroups": ["site"],
        "samples": samples,
        "findings": [],
        "association": 0.002,
        "regularized": True,
        "memorizing": {"rows": 16, "trivial": 1.0, "attempts": attempts, "anatomy": ANATOMY},
        "arms": {
            name: {"change": {name.replace(" ", "_"): 1}, "fits": [fit(skills)], "error": None}
            for name, skills in arms.items()
        },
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
    assert named(drawn({arm.BASELINE: (0.99, 0.7, 0.1)}, 2000, split="given")) == both
    assert named(drawn({arm.BASELINE: (0.99, 0.4, 0.15)}, 2000, split="given")) == both[::-1]


def test_a_decline_that_early_stopping_prevents_counts_only_without_regularization():
    evidence = drawn({arm.BASELINE: (0.52, 0.5, 0.5), "later": (0.99, 0.2, 0.2)})
    evidence["arms"][arm.BASELINE]["fits"][0]["last"] = evidence["arms"].pop("later")["fits"][0][
        "last"
    ]
    assert named(evidence) == []
    assert named({**evidence, "regularized": False}) == ["overfitting"]


def test_a_low_score_is_underfitting_only_if_something_does_better():
    assert named(drawn({arm.BASELINE: even(0.3), arm.CAPACITY: even(0.31)})) == []
    (cause,) = causes(drawn({arm.BASELINE: even(0.3), arm.CAPACITY: even(0.8)}))
    assert (cause.cause, cause.flags) == ("underfitting", ["--vary", "more_capacity=1"])


def test_the_tiny_batch_tells_a_low_rate_from_few_updates():
    arms = {arm.BASELINE: even(0.2), arm.UPDATES: even(0.8), arm.HIGHER_RATE: even(0.8)}
    assert named(drawn(arms, memorizes=False)) == ["optimization"]
    assert named(drawn(arms, memorizes=True)) == ["underfitting"]


def test_memorized_noise_is_no_signal_unless_some_model_finds_one():
    arms = {arm.BASELINE: (0.9, 0, 0)}
    assert named(drawn(arms, association=0.5)) == ["no_signal"]
    assert named(drawn({**arms, arm.ALL_DATA: even(0.5)}, association=0.5)) == ["overfitting"]


def test_a_subgroup_whose_targets_vary_more_has_not_failed():
    assert named(drawn({arm.BASELINE: even(0.85)}, site=(3, 1))) == []
    (cause,) = causes(drawn({arm.BASELINE: even(0.85)}, site=(1, 6)))
    assert cause.cause == "subgroup" and "site=c" in cause.evidence[0]


def test_few_rows_are_said_to_be_too_few():
    assert doubts(drawn({arm.BASELINE: even(0.5)})) == []
    assert any("too few" in doubt for doubt in doubts(drawn({arm.BASELINE: even(0.5)}, rows=10)))


def test_a_leak_comes_first_and_its_flag_is_taken_whole():
    fix = "pass --data.drop='a,it'\"'\"'s paid'"
    leak = {"check": "x", "kind": "leakage", "severity": "error", "where": "", "message": "m"}
    found = causes(drawn({arm.BASELINE: (0.95, 0.4, 0.4)}, findings=[{**leak, "fix": fix}]))
    assert [each.cause for each in found] == ["leakage", "overfitting"]
    assert found[0].flags == ["--data.drop=a,it's paid"]


def test_intervals_cover_when_rows_come_in_groups():
    random, blocks = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    draws = (random.normal(size=20)[blocks] + random.normal(size=200) for _ in range(1000))
    estimates = [ratio(values, 1.0, blocks) for values in draws]
    assert 0.93 < np.mean([abs(each.value) < each.reach() for each in estimates]) < 0.97


def test_under_make_the_next_command_is_a_make_command(monkeypatch):
    monkeypatch.setenv("MAKELEVEL", "1")
    words = shlex.split(command("diagnose", Path("a b.yaml"), ["--data.drop=$x"]))
    assert words == ["make", "diagnose", "RECIPE='a b.yaml'", "ARGS='--data.drop=$$x'"]
