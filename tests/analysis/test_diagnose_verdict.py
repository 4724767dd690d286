"""The verdict and the list of arms, on evidence that is drawn at random with known skills."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from heldout import recipe as recipes
from heldout.analysis.diagnose import arms
from heldout.analysis.diagnose.evidence import Arm, Evidence, SkillScale, Subgroup
from heldout.analysis.diagnose.memorize import Attempt, TinyBatch
from heldout.analysis.diagnose.run import describe
from heldout.analysis.diagnose.samples import SPLITS
from heldout.analysis.diagnose.verdict import Verdict
from heldout.probes.probe import Leak
from heldout.reports import diagnosis as report
from heldout.reports.terminal import command
from heldout.scoring import stats
from heldout.scoring.metrics import mean
from heldout.scoring.stats import Estimate
from heldout_callbacks import Finding

SIGNAL, NO_SIGNAL = Estimate(0.3, 0.03, 500), Estimate(0.0, 0.03, 500)


def drawn(skills, rows=600, seed=0, split="random", **more):
    """A regression. `skills` has each arm's skill on training, reserved and validation rows."""
    targets, noise = np.random.default_rng(seed).normal(size=(2, 3, rows))
    targets /= targets.std(1, keepdims=True)

    def losses(name):
        found = {}
        for part, y, luck, skill in zip(SPLITS, targets, noise, skills[name], strict=True):
            errors = ((1 - skill) * y + np.sqrt(skill * (1 - skill)) * luck) ** 2
            found[part] = stats.jackknife(lambda w, e=errors: mean(e, w), np.arange(rows) % 64)
        return found

    def trained(name):
        change = None if name in arms.REFERENCES else {name.replace(" ", "_"): 1}
        return Arm(change, {part: 1 - values for part, values in losses(name).items()})

    evidence = Evidence(
        name="drawn",
        split=split,
        rows=dict.fromkeys(SPLITS, rows),
        audited=True,
        regularized=True,
        tiny_batch=TinyBatch([Attempt(16, losses=[1.0, 0.05], memorized=True)], []),
        scale=SkillScale("r2"),
        arms={name: trained(name) for name in skills},
        association=SIGNAL,
        last=trained(arms.BASELINE).skills,
        losses={"best": losses(arms.BASELINE)},
    )
    return replace(evidence, **more)


def named(evidence):
    return list(Verdict(evidence).causes)


def only_cause(evidence):
    (found,) = Verdict(evidence).causes.items()
    return found


def even(skill):
    return skill, skill, skill


def warning(check, kind="training", **more):
    return Leak(Finding(check, kind, "warning", "", "it was seen.", "mend it"), **more)


@pytest.mark.parametrize("skill", [0.5, 0.97])
@pytest.mark.parametrize("rows", [40, 600])
def test_an_error_that_nothing_removes_is_seldom_a_sure_cause(skill, rows):
    skills = dict.fromkeys((arms.BASELINE, arms.CAPACITY), even(skill))
    verdicts = [Verdict(drawn(skills, rows, seed, "given")) for seed in range(60)]
    assert sum(any(each.is_sure for each in verdict.causes.values()) for verdict in verdicts) <= 4


def test_the_reserved_rows_tell_shift_from_overfitting():
    assert named(drawn({arms.BASELINE: (0.95, 0.93, 0.4)}, split="time")) == ["shift"]
    assert named(drawn({arms.BASELINE: (0.95, 0.4, 0.4)}, split="time")) == ["overfitting"]


def test_the_larger_cause_comes_first():
    both = ["shift", "overfitting"]
    assert named(drawn({arms.BASELINE: (0.99, 0.6, 0.05)}, 2000, split="given")) == both
    assert named(drawn({arms.BASELINE: (0.99, 0.4, 0.15)}, 2000, split="given")) == both[::-1]


def test_a_decline_that_early_stopping_prevents_counts_only_without_regularization():
    evidence = drawn({arms.BASELINE: (0.52, 0.5, 0.5), "later": (0.99, 0.2, 0.2)})
    evidence.last = evidence.arms.pop("later").skills
    assert named(evidence) == []
    assert named(replace(evidence, regularized=False)) == ["overfitting"]


def test_a_low_score_is_underfitting_only_if_something_does_better():
    assert named(drawn({arms.BASELINE: even(0.3), arms.CAPACITY: even(0.31)})) == []
    cause, row = only_cause(drawn({arms.BASELINE: even(0.3), arms.CAPACITY: even(0.8)}))
    assert (cause, row.remedy.change) == ("underfitting", {"more_capacity": 1})


def test_a_gain_is_judged_by_the_share_of_the_error_that_it_removes():
    assert named(drawn({arms.BASELINE: even(0.76), arms.CAPACITY: even(0.85)})) == ["underfitting"]
    assert named(drawn({arms.BASELINE: (0.96, 0.68, 0.68)})) == ["overfitting"]


def test_a_loss_is_judged_against_the_best_arm_and_not_the_untrained_model():
    skills = {arms.BASELINE: even(1 - 1.15 / 50), arms.UPDATES: even(1 - 0.64 / 50)}
    assert named(drawn(skills, scale=SkillScale("loss", 50, 0))) == ["underfitting"]


def test_a_baseline_that_blows_up_on_a_few_rows_is_beaten():
    evidence = drawn({arms.BASELINE: even(0.1), arms.LOWER_RATE: even(0.8)})
    for values in evidence.arms[arms.BASELINE].skills.values():
        values[0] = -1e5
    assert named(evidence) == ["optimization"]


@pytest.mark.parametrize(
    ("rates", "cause"), [([arms.HIGHER_RATE], "optimization"), (arms.RATES, "underfitting")]
)
def test_a_tie_with_more_updates_is_blamed_on_the_rate_only_if_that_is_unusual(rates, cause):
    skills = dict.fromkeys([arms.BASELINE, *rates], even(0.3))
    assert named(drawn(skills | dict.fromkeys([arms.HIGHER_RATE, arms.UPDATES], even(0.8)))) == [
        cause
    ]


def test_memorized_noise_is_no_signal_unless_some_model_finds_one():
    skills = {arms.BASELINE: (0.9, 0, 0)}
    assert named(drawn(skills, association=NO_SIGNAL)) == ["no_signal"]
    assert named(drawn(skills | {arms.ALL_ROWS: even(0.5)}, association=NO_SIGNAL)) == [
        "overfitting"
    ]


@pytest.mark.parametrize(
    ("skills", "check", "cause"),
    [
        (even(0.0), None, "no_signal"),
        (even(0.02), "no-better-than-trivial", "no_signal"),
        ((0.62, 0.5, 0.5), "class-missing", "overfitting"),
    ],
)
def test_a_poor_or_warned_run_is_never_healthy(skills, check, cause):
    findings = [warning(check)] if check else []
    name, row = only_cause(drawn({arms.BASELINE: skills}, findings=findings))
    assert (name, row.is_sure) == (cause, False)


def test_few_rows_are_said_to_be_too_few():
    assert Verdict(drawn({arms.BASELINE: even(0.5)})).doubts() == []
    assert "too few" in Verdict(drawn({arms.BASELINE: even(0.3)}, rows=8)).doubts()[0]


def test_a_suspected_leak_comes_before_overfitting_but_after_shift():
    leak = warning("x", "leakage", remedy={"data.drop": ["it's paid"]})
    found = Verdict(drawn({arms.BASELINE: (0.95, 0.4, 0.4)}, findings=[leak])).causes
    assert list(found) == ["leakage", "overfitting"]
    assert found["leakage"].remedy.change == leak.remedy
    later = drawn({arms.BASELINE: (0.95, 0.95, 0.4)}, split="time", findings=[leak])
    assert named(later) == ["shift", "leakage"]


def test_the_remedy_is_the_arm_that_did_best_and_never_one_that_did_harm():
    skills = {arms.BASELINE: (0.95, 0.5, 0.5), arms.TIGHTER: (0.8, 0.48, 0.48)}
    cause, row = only_cause(drawn(skills | {arms.LOWER_RATE: (0.9, 0.58, 0.58)}))
    assert (cause, row.remedy.change) == ("overfitting", {"a_lower_learning_rate": 1})
    verdict = Verdict(drawn(skills | {arms.TREES: (0.99, 0.7, 0.7)}))
    remedy = verdict.causes["overfitting"].remedy
    assert (remedy.words, remedy.change) == (arms.TREES, {})
    assert verdict.rival().startswith("Boosted trees did better than every network tried: R² 0.")


def test_an_undeclared_subgroup_must_be_further_behind_than_a_declared_one():
    excess = Estimate(0.2, 0.02, 60)
    group = Subgroup("site = 'c'", "site", True, 300, 0.3, 0.3, 0.4, 0.7, 2.0, excess, True, 0.0)
    skills = {arms.BASELINE: even(0.6)}
    assert named(drawn(skills, subgroups=[group])) == ["subgroup"]
    assert named(drawn(skills, subgroups=[replace(group, declared=False)])) == []
    assert named(drawn(skills, subgroups=[replace(group, declared=False, skill=0)])) == ["subgroup"]


def test_the_table_gives_every_cause_its_share_in_the_units_of_the_score():
    skills = {arms.BASELINE: (0.5, 0.4, 0.4), arms.CAPACITY: (0.8, 0.7, 0.7)}
    evidence = drawn(skills, 4000, scale=SkillScale("auroc", 0.5, 1))
    table = {row["cause"]: row for row in Verdict(evidence).table()}
    assert len(table) == 7 and table["shift"]["estimate"] is None
    low, high = table["underfitting"]["interval"]
    assert low < 0.15 < high and high - low < 0.05
    shares = [table[cause]["share"] for cause in ("underfitting", "overfitting", "no_signal")]
    assert shares == pytest.approx([1 / 2, 1 / 6, 1 / 2], abs=0.06)

    text = printed(evidence)
    assert "skill" not in text and "a random split cannot show it" in text


def printed(evidence):
    return report.text(describe(Verdict(evidence), Path("drawn.yaml"), [])[1])


def test_what_costs_nothing_has_no_remedy():
    evidence = drawn(
        {arms.BASELINE: (0.5, 0.6, 0.7), arms.TIGHTER: (0.5, 0.62, 0.72)}, split="given"
    )
    table = {row["cause"]: row for row in Verdict(evidence).table()}
    for cause in ("overfitting", "shift"):
        assert (table[cause]["estimate"], table[cause]["remedy"]) == (0, "no cost was found")


def test_what_a_model_with_skill_lacks_is_not_called_no_signal():
    sound = printed(drawn({arms.BASELINE: even(0.6)}))
    assert "unexplained" in sound and "no_signal" not in sound
    noise = printed(drawn({arms.BASELINE: (0.9, 0, 0)}, association=NO_SIGNAL))
    assert "no_signal" in noise and "unexplained" not in noise


def test_the_arms_are_a_fixed_list_and_a_short_run_is_lengthened_enough():
    changes = arms.Changes(recipes.load(["table"], {"trainer.max_epochs": 2})).arms([0.1, 10], 30)
    assert {name: change for name, change in changes.items() if change} == {
        arms.UPDATES: {"trainer.max_epochs": 20},
        arms.CAPACITY: {"model.width": 256},
        arms.LOWER_RATE: {"optimizer.lr": 3e-4},
        arms.HIGHER_RATE: {"optimizer.lr": 0.03},
        arms.LOOSER: {"model.dropout": 0, "optimizer.weight_decay": 0},
        arms.TIGHTER: {"model.dropout": 0.4, "optimizer.weight_decay": 1},
        arms.HALF_ROWS: {"data.fraction": 0.5},
    }


def test_under_make_the_next_command_is_a_make_command(monkeypatch):
    monkeypatch.setenv("MAKELEVEL", "1")
    words = shlex.split(command("diagnose", Path("a b.yaml"), ["--data.drop=$x"]))
    assert words == ["make", "diagnose", "RECIPE='a b.yaml'", "ARGS='--data.drop=$$x'"]
