import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.verdicts import WORLDS, World, rates
from heldout.scoring import stats

LEVEL = 1 - stats.ALPHA


@given(st.lists(st.integers(0, 300), min_size=1, max_size=400))
def test_blocks_and_halves_never_part_a_unit(units):
    units = np.array(units)
    blocks = stats.blocks(units)
    assert len(set(zip(units, blocks, strict=True))) == len(set(units))
    assert set(blocks) == set(range(min(len(set(units)), stats.BLOCKS)))
    assert len(set(stats.second_half(blocks))) == min(2, len(set(units)))


def test_blocks_of_time_are_halved_into_earlier_and_later():
    blocks = stats.blocks(np.repeat(np.arange(20), 3))
    assert stats.second_half(blocks).tolist() == [False] * 30 + [True] * 30


def test_pseudo_values_of_a_mean_are_the_means_of_the_blocks():
    values, blocks = np.random.default_rng(0).normal(size=60), np.arange(60) % 12
    pseudo = stats.jackknife(lambda weights: weights @ values / weights.sum(1), blocks)
    np.testing.assert_allclose(pseudo, values.reshape(5, 12).mean(0))


def test_joined_parts_weigh_the_same_whatever_their_size():
    assert stats.joined([np.array([1.0]), np.array([2.0, 3.0, 4.0])]).mean() == pytest.approx(2)


def test_without_rows_it_is_welchs_interval_or_where_seeds_pair_the_paired_one():
    baseline = np.array([0.80, 0.83, 0.79, 0.85, 0.81])
    apart, along = (
        np.array([0.9, 0.84, 0.88, 0.86, 0.83]),
        baseline + np.array([1, 2, 1, 2, 3]) / 1e3,
    )
    welch = scipy.stats.ttest_ind(apart, baseline, equal_var=False).confidence_interval(LEVEL)
    paired = scipy.stats.ttest_rel(along, baseline).confidence_interval(LEVEL)
    assert stats.interval(apart[:, None], baseline[:, None]) == pytest.approx(welch)
    assert stats.interval(along[:, None], baseline[:, None]) == pytest.approx(paired)


def test_seeds_that_agree_exactly_still_leave_the_luck_of_the_rows():
    rows = np.random.default_rng(0).normal(0.05, 1, 40)
    arm, baseline = np.tile(rows, (5, 1)), np.zeros((5, 40))
    bounds = stats.interval(arm, baseline)
    assert bounds == pytest.approx(scipy.stats.ttest_1samp(rows, 0).confidence_interval(LEVEL))
    assert stats.interval(arm, baseline, comparisons=4)[1] > bounds[1]


def test_two_seeds_that_move_both_arms_alike_give_a_narrow_interval():
    baseline = np.array([[0.55], [0.78]])
    low, high = stats.interval(baseline + np.array([[0.0009], [0.0005]]), baseline)
    assert -0.01 < low < 0 < high < 0.01


def test_the_seeds_that_are_advised_do_settle_the_difference():
    def arms(seeds):  # with the same mean and variance, however many seeds there are
        luck = np.linspace(-1, 1, seeds)
        luck = (luck / luck.std(ddof=1))[:, None] / 100
        return 0.01 + luck, -luck

    needed = stats.seeds_to_settle(*arms(3))
    assert stats.interval(*arms(needed - 1))[0] < 0 < stats.interval(*arms(needed))[0]
    rows = np.random.default_rng(0).normal(0, 1, 40)
    assert (
        stats.seeds_to_settle(np.tile(rows - rows.mean() + 0.1, (3, 1)), np.zeros((3, 40))) is None
    )


def test_one_seed_is_unclear_and_direction_follows_the_metric():
    assert stats.verdict(stats.interval(np.ones((1, 9)), np.zeros((1, 9))), True) == "unclear"
    assert stats.verdict((0.1, 0.2), True) == stats.verdict((-0.2, -0.1), False) == "better"
    assert stats.verdict((0.1, 0.2), False) == "worse"


def test_equal_arms_seldom_get_a_verdict_and_three_standard_errors_are_found():
    false, found = rates(World(rows=64, units=32), 1000)
    assert false <= 0.07
    assert found >= 0.70


@pytest.mark.parametrize(
    "name", ["3 arms and the baseline", "20 blocks of time, correlated 0.2", "2 seeds"]
)
def test_more_arms_fewer_seeds_or_drift_in_time_do_not_raise_the_false_verdicts(name):
    # Of 200 studies, 7% is 14, and 20 is that plus its sampling error.
    assert rates(WORLDS[name], 200)[0] <= 0.10


def test_halving_takes_away_the_advantage_of_a_noisy_arm():
    noisy = World(rows=64, units=32, seed=0, unit=0, noisier=5)
    assert rates(noisy, 200)[0] <= 0.10 < 0.5 < rates(noisy, 200, halved=False)[0]
