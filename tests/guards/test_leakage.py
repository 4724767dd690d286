"""Leaks between splits, and healthy data that looks much like them."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

from heldout_callbacks import LeakageCheck
from heldout_callbacks.leakage.recorder import SAMPLE_VALUES, Recorder
from tests.guards.feeds import cut, feed, listed
from tests.guards.programs import (
    ROWS,
    SIZES,
    Data,
    Jittered,
    alarms,
    at_random,
    draws,
    fit_and_test,
    fit_one_epoch,
    in_order,
    standardised,
    table,
    visits,
    windows,
)

COPIES, WINDOWS = "validation-in-training", "windows-overlap"
GROUPS, TARGET, SCALER = "groups-across-splits", "target-in-inputs", "scaler-saw-held-out"


def labels(rows=ROWS, classes=2):
    return torch.randint(classes, (rows,))


def blobs(count, width, spread, rows=ROWS):
    blob = labels(rows, count)
    return spread * torch.randn(count, width)[blob] + torch.randn(rows, width), blob


def categories(columns, values, rows=ROWS):
    shares = torch.rand(columns, values) ** 2 + 0.05
    return torch.multinomial(shares, rows, replacement=True).T


def one_hot(codes):
    return F.one_hot(codes).flatten(1).float()


def sentences(rows=ROWS, shortest=1):
    """Short and long, of words as unevenly common as real ones."""
    lengths = torch.randint(shortest, 14, (rows,))
    shares = 1 / torch.arange(1.0, 200)
    return [2 + torch.multinomial(shares, int(length), replacement=True) for length in lengths]


def padded(rows):
    ids = pad_sequence([tokens for tokens, _ in rows], batch_first=True, padding_value=1)
    return {"mask": (ids != 1).long(), "ids": ids, "labels": torch.tensor([y for _, y in rows])}


def texts(rows):
    return [(" ".join(f"w{t}" for t in row.tolist()), len(row) % 2) for row in rows]


def sliding(series, length=8, stride=1):
    rows = series.unfold(0, length + 1, stride)
    return rows[..., :-1].clone(), rows[..., -1].clone()


def twice(*columns, times=2):
    return [column.repeat_interleave(times, 0) for column in columns]


def lean(program):
    return {finding.check for finding in alarms(program, LeakageCheck())}


# ------------------------------------------------------------- with a real classifier


@draws(SCALER)
def test_scaler_fitted_before_split(guards):
    fit_and_test(guards, data=Data(*in_order(standardised(slice(None)))), max_epochs=1)


@draws()
def test_scaler_fitted_on_train(guards):
    fit_and_test(guards, data=Data(*in_order(standardised(slice(SIZES[0])))))


@draws(COPIES)
def test_oversampled_before_split(guards):
    x, y = table(ROWS - 96, threshold=1.5)
    rare = y.nonzero().flatten()
    rows = torch.cat([torch.arange(len(y)), rare[torch.randint(len(rare), (96,))]])
    fit_one_epoch(guards, data=Data(*at_random(TensorDataset(x[rows], y[rows]))))


@draws()
def test_rows_repeat_naturally(guards):
    x, y = table()
    fit_one_epoch(guards, data=Data(*in_order(TensorDataset((x > 0).float(), y))))


@draws(GROUPS)
def test_patient_across_splits(guards):
    fit_one_epoch(guards, data=Data(*at_random(visits())))


@draws()
def test_patients_kept_apart(guards):
    fit_one_epoch(guards, data=Data(*in_order(visits())))


@draws(WINDOWS)
def test_shuffled_overlapping_windows(guards):
    fit_one_epoch(guards, data=Data(*at_random(windows())))


@draws()
def test_chronological_windows(guards):
    fit_one_epoch(guards, data=Data(*in_order(windows())))


@draws(TARGET)
def test_target_copied_into_feature(guards):
    x, y = table()
    x[:, -1] = 2.5 * y - 1
    fit_one_epoch(guards, data=Data(*in_order(TensorDataset(x, y))))


# -------------------------------------------------------------------- kinds of data


def with_column(make, y=None):
    x, label = table()
    y = label if y is None else y(x)
    return cut(torch.cat([x, make(y).float().view(ROWS, -1)], dim=1), y)


def price(x):
    return (x[:, 0] + x[:, 1] / 2 + x[:, 2] / 2 + torch.randn(ROWS) / 2).exp()


def scaled(scale, on, shape=(8,)):
    """`scale` gives a function from the rows that it is fitted on."""
    x = 5 + 3 * torch.randn(ROWS, *shape)
    return cut(scale(x[:on])(x), labels(), shuffle=False)


def standard(*axes):
    return lambda f: lambda x: (x - f.mean(axes, keepdim=True)) / f.std(axes, keepdim=True)


def min_max(fitted):
    return lambda x: (x - fitted.amin(0)) / (fitted.amax(0) - fitted.amin(0))


def some_shared(x, y, count, change=lambda rows: rows):
    train, val, test = cut(x, y)
    val.tensors[0][-count:] = change(train.tensors[0][:count].clone())
    val.tensors[1][-count:] = train.tensors[1][:count]
    return train, val, test


def blank_rows():
    x, y = table()
    x[torch.rand(ROWS) < 0.15] = 0
    return cut(x, y)


def latent_classes(classes, columns, flips, rows=ROWS):
    kind = labels(rows, classes)
    x = (torch.rand(classes, columns) < 0.5)[kind] ^ (torch.rand(rows, columns) < flips)
    return cut(x.float(), kind % 2)


def wave(period, noise, rows=ROWS + 16):
    return (
        2 * torch.pi * torch.arange(rows).double() / period
    ).sin().float() + noise * torch.randn(rows)


def markov(rows, length):
    moves, state = torch.rand(12, 12) ** 8, labels(rows, 12)
    steps = [state := torch.multinomial(moves[state], 1)[:, 0] for _ in range(length)]
    return torch.stack(steps, 1)


def next_tokens(tokens):
    return cut(tokens[:, :-1], tokens[:, 1:])


def of(make, *parts):
    """Rows whose target, or whose other fields, follow from `x`."""
    x = make()
    return cut(x, *(part(x) for part in parts))


def normal(*shape):
    return lambda: torch.randn(ROWS, *shape)


def real(load):
    x, y = load(return_X_y=True)
    return cut(torch.tensor(x).float(), torch.tensor(y))


def weighted():
    train, val, test = at_random(TensorDataset(*table(threshold=1.5)))
    y = train[:][1]
    return DataLoader(train, 32, sampler=WeightedRandomSampler(1 / y.bincount()[y], 256)), val, test


def overlapping_subsets():
    rows = Jittered(TensorDataset(*table()))
    return Subset(rows, range(150)), DataLoader(Subset(rows, range(128, 192)), 64)


def own_scalers():
    return [TensorDataset(standard(0)(s[:][0])(s[:][0]), s[:][1]) for s in cut(*table())]


def templates():
    words = np.array([["the", "a", "one"], ["red", "big", "old"], ["cat", "dog", "elephant"]] * 2)
    return listed(
        [
            (" ".join(words[range(6), row]), row[1] % 2)
            for row in labels(ROWS * 6, 3).view(-1, 6).tolist()
        ]
    )


def train_scored_too():
    train, val, _ = scaled(standard(0), 128)
    return train, [DataLoader(val, 32), DataLoader(train, 32)]


def graph():
    x, y = table()
    return [DataLoader([(x, y, mask)], None) for mask in (y == 0, y == 1)]


@dataclasses.dataclass
class Pair:
    features: torch.Tensor
    target: torch.Tensor


LEAKS = {
    COPIES: {
        "every row twice": lambda: cut(*twice(*table(128))),
        "every row four times": lambda: cut(*twice(*table(64), times=4)),
        "two rows": lambda: some_shared(*table(), 2),
        "two columns": lambda: cut(*twice(torch.randn(128, 2), labels(128))),
        "images": lambda: some_shared(
            labels(ROWS * 192, 256).byte().view(-1, 3, 8, 8), labels(), 8
        ),
        "large images": lambda: some_shared(torch.rand(64, 3, 64, 64), labels(64), 4),
        "tokens": lambda: some_shared(labels(ROWS * 8, 50).view(-1, 8), labels(), 8),
        "texts": lambda: listed(texts(sentences(128, shortest=5)) * 2),
        "many yes/no columns": lambda: cut(
            *twice((torch.rand(128, 40) < 0.5).float(), labels(128))
        ),
        "one-hot and a number": lambda: cut(
            *twice(torch.cat([one_hot(categories(4, 4, 128)), torch.randn(128, 2)], 1), labels(128))
        ),
        "with row numbers": lambda: cut(*twice(*table(128)), torch.arange(ROWS)),
        "no labels": lambda: listed(list(torch.randn(128, 8)) * 2),
        "few values, same rows": lambda: (
            2 * [TensorDataset(labels(ROWS * 6).view(-1, 6), labels())]
        ),
        "augmented subsets": overlapping_subsets,
        "large": lambda: some_shared(*table(8000), 100),
    },
    GROUPS: {
        "ids alone": lambda: cut(
            torch.randn(ROWS, 8), *twice(labels(32), torch.arange(32), times=8)
        ),
        "named by strings": lambda: listed(
            [{**row, "patient_id": f"p{row['patient_id']}"} for row in visits()]
        ),
    },
    WINDOWS: {
        "random walk": lambda: cut(*sliding(torch.randn(ROWS).cumsum(0), 16)),
        "stride four": lambda: cut(*sliding(torch.randn(4 * ROWS), 8, stride=4)),
        "channels first": lambda: cut(*sliding(torch.randn(ROWS, 3))),
        "channels last": lambda: cut(sliding(torch.randn(ROWS, 5))[0].mT),
        "tokens": lambda: next_tokens(labels(2 * ROWS, 50).unfold(0, 17, 2)),
    },
    TARGET: {
        "one-hot": lambda: with_column(F.one_hot, lambda x: x[:, :4].argmax(1)),
        "recoded": lambda: with_column(
            lambda y: torch.tensor([7, 1, 4])[y], lambda x: x[:, :3].argmax(1)
        ),
        "number": lambda: with_column(lambda y: 1.8 * y + 32, price),
        "window holds its target": lambda: cut(
            x := sliding(torch.randn(ROWS).cumsum(0))[0], x[:, -1], shuffle=False
        ),
    },
    SCALER: {
        "training and validation": lambda: scaled(standard(0), 192)[:2],
        "by channel": lambda: scaled(standard(0, 2, 3), ROWS, (3, 4, 4)),
        "one statistic": lambda: scaled(standard(0, 1), ROWS),
        "min-max": lambda: scaled(min_max, ROWS),
        "one for each split": own_scalers,
    },
}

HEALTHY = {
    "blank rows": blank_rows,
    "one column": lambda: of(normal(1), lambda x: 2 * x + 1),
    "two columns": lambda: of(normal(2), lambda x: (x.sum(1) > 0).long()),
    "a grid": lambda: cut(torch.cartesian_prod(*[torch.linspace(-1, 1, 4)] * 4), labels()),
    "two blobs": lambda: cut(*blobs(2, 8, spread=5)),
    "apart in one column": lambda: cut(
        torch.randn(ROWS, 8) + 10 * (y := labels())[:, None] * torch.eye(8)[0], y
    ),
    "a threshold on one column": lambda: of(normal(8), lambda x: (x[:, 0] > 0).long()),
    "linear": lambda: of(normal(8), lambda x: x @ torch.randn(8)),
    "a subgroup beside the label": lambda: of(
        lambda: labels(ROWS * 8).view(-1, 8).float(),
        lambda x: x[:, :3].sum(1).long() % 2,
        lambda x: x[:, 0].long(),
    ),
    "autoencoder": lambda: of(normal(8), torch.clone),
    "denoising": lambda: of(normal(1, 6, 6), lambda x: x + 0.1 * torch.randn_like(x)),
    "clean shapes": lambda: cut(
        F.one_hot(y := labels(classes=4)).repeat_interleave(16, 1).float(), y
    ),
    "pixels": lambda: cut(labels(ROWS * 16, 256).view(-1, 16) / 255, labels()),
    "sparse": lambda: cut((torch.rand(ROWS, 200) < 0.01).float(), labels()),
    "sparse counts": lambda: cut(torch.poisson(torch.rand(30).pow(4).expand(ROWS, -1)), labels()),
    **{
        f"{n} yes/no columns": lambda n=n: cut(labels(ROWS * n).view(-1, n).float(), labels())
        for n in (3, 12, 14)
    },
    **{
        f"{n} one-hot columns": lambda n=n: cut(one_hot(categories(n, 5)), labels())
        for n in (1, 4, 7)
    },
    "one-hot, large": lambda: cut(one_hot(categories(10, 5, 8000)), labels(8000)),
    "scaled categories": lambda: cut(categories(5, 6) * torch.randn(5), labels()),
    "rounded": lambda: cut(torch.randn(ROWS, 3).mul(4).round(), labels()),
    "correlated answers": lambda: latent_classes(4, 30, flips=0.05),
    "correlated answers, large": lambda: latent_classes(8, 40, flips=0.03, rows=4000),
    "users and items": lambda: cut(
        labels(classes=30), labels(classes=40), labels(classes=5).float()
    ),
    "a rounded measurement decides": lambda: of(
        lambda: torch.randn(ROWS, 4).round(decimals=1), lambda x: (x[:, 0] > 0).long()
    ),
    "a scaled code decides": lambda: cut(
        torch.cat([torch.randn(ROWS, 4), (c := labels(classes=30))[:, None] / 30], 1), c % 2
    ),
    "sites on both sides": lambda: cut(*table(), labels(classes=20)),
    "language model": lambda: next_tokens(markov(ROWS, 10)),
    "language model, long": lambda: next_tokens(markov(2000, 24)),
    "counting": lambda: next_tokens((labels(classes=50)[:, None] + torch.arange(9)) % 50),
    "sorting": lambda: of(lambda: labels(ROWS * 4, 8).view(-1, 4), lambda x: x.sort().values),
    "texts": lambda: listed(texts(sentences())),
    "templates": templates,
    "a wave": lambda: cut(*sliding(wave(24, 0), 16), shuffle=False),
    "a noisy wave": lambda: cut(*sliding(wave(25.13, 0.02), 16), shuffle=False),
    "a random walk": lambda: cut(*sliding(torch.randn(ROWS).cumsum(0), 16), shuffle=False),
    "a trend": lambda: cut(*sliding(torch.arange(ROWS) / 10), shuffle=False),
    "windows that do not overlap": lambda: cut(*sliding(torch.randn(9 * ROWS), 8, stride=9)),
    "waves of random phase": lambda: cut(
        (6.3 * torch.rand(ROWS, 1) + torch.arange(16) / 3).sin(), labels()
    ),
    "min-max on train": lambda: scaled(min_max, 128),
    "min-max on train, clipped": lambda: scaled(lambda f: lambda x: min_max(f)(x).clamp(0, 1), 128),
    "clipped": lambda: cut((0.5 + 0.19 * torch.randn(ROWS, 8)).clamp(0, 1), labels()),
    "by channel on train": lambda: scaled(standard(0, 2, 3), 128, (3, 4, 4)),
    "each row on its own": lambda: scaled(standard(1), ROWS),
    "powers of a grid": lambda: cut(torch.linspace(-1, 1, ROWS)[:, None] ** torch.arange(1, 6)),
    "weighted sampler": weighted,
    "training rows scored too": train_scored_too,
    "one graph": graph,
    **{
        load.__name__: lambda load=load: real(load)
        for load in (load_iris, load_wine, load_breast_cancer, load_digits)
    },
}


@pytest.mark.parametrize(("check", "name"), [(c, name) for c in LEAKS for name in LEAKS[c]])
def test_a_leak_is_caught(check, name):
    assert lean(lambda guards: feed(guards, *LEAKS[check][name](), max_epochs=1)) >= {check}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_data_draws_nothing(name):
    assert lean(lambda guards: feed(guards, *HEALTHY[name](), max_epochs=1)) == set()


@pytest.mark.parametrize(("copies", "found"), [(1, set()), (2, {COPIES})])
def test_tokens_padded_batch_by_batch(copies, found):
    def program(guards):
        rows = [(tokens, len(tokens) % 2) for tokens in sentences(ROWS // copies, 2 * copies)]
        feed(guards, *listed(rows * copies), batch=8, collate=padded)

    assert lean(program) == found


@pytest.mark.parametrize(
    "collate",
    [
        lambda x, y: Pair(x, y),
        lambda x, y: {"inputs": {"a": x[:, :3], "b": x[:, 3:].numpy()}, "note": None},
        lambda x, y: (x.T[..., None], y),  # time first
        lambda x, y: ([row[: 4 + int(row[0] > 0) + int(row[1] > 0)] for row in x], y),
        lambda x, y: (x.bfloat16(), y.bool()),
        lambda x, y: (x.to_sparse(), y),
    ],
)
@pytest.mark.parametrize(("copies", "found"), [(1, set()), (2, {COPIES})])
def test_any_shape_of_batch(collate, copies, found):
    def program(guards):
        parts = cut(*twice(*table(ROWS // copies), times=copies))
        feed(
            guards, *parts, collate=lambda rows: collate(*map(torch.stack, zip(*rows, strict=True)))
        )

    assert lean(program) == found


def test_pairs_from_one_pool_are_not_taken_for_copies():
    def program(guards):
        items = torch.randn(12, 8)
        feed(guards, *cut(items[labels(classes=12)], items[labels(classes=12)], labels()))

    assert lean(program) == set()


def test_batches_that_cannot_be_read_are_listed_as_not_checked():
    check = LeakageCheck()
    feed([check], range(128), range(64), range(64), collate=lambda rows: object())
    assert {"leakage:train", "leakage:val", "leakage:test"} <= set(check.not_checked)


def test_memory_is_bounded_and_the_sample_spans_the_pass():
    seen = Recorder()
    for number in range(3000):
        seen.add(torch.full((16, 1000), number))
    split = seen.record()
    sample = split.sample["batch"]
    assert sample.size <= SAMPLE_VALUES
    assert len(split) < 3000 * 16
    assert np.array_equal(sample[:, 0], split.sampled // 16)
    assert split.sampled.max() > 0.9 * len(split)
