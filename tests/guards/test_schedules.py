"""Learning-rate schedules that do not fit the run, and some that do."""

import math

import pytest
from torch.optim import lr_scheduler

from tests.guards.programs import (
    LR,
    Classifier,
    Data,
    checks,
    draws,
    fit,
    grouped_adamw,
    keep_best,
    mlp,
    splits,
)

STEPS = 12  # of three epochs
SCHEDULE = "schedule-mismatch"


UNVALIDATED = {"max_epochs": 3, "limit_val_batches": 0}


def scheduled(make, interval):
    def optimizer(module):
        adamw = grouped_adamw(module)
        return [adamw], [{"scheduler": make(adamw), "interval": interval}]

    return Classifier(mlp(), optimizer)


def cosine(length):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length)


def function(factor):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, factor)


def warm_up_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), cosine(STEPS - 2)(optimizer)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


# Each schedule, and the interval that it is meant for.
SCHEDULES = {
    "cosine over steps": (cosine(STEPS), "step"),
    "cosine over epochs": (cosine(3), "epoch"),
    "one cycle": (lambda o: lr_scheduler.OneCycleLR(o, LR, total_steps=STEPS), "step"),
    "warm-up": (function(lambda step: min(1, step / 8)), "step"),
    "warm-up, then cosine": (warm_up_then_cosine, "step"),
    "a cosine function": (function(lambda n: (1 + math.cos(math.pi * n / STEPS)) / 2), "step"),
    "linear over epochs": (function(lambda epoch: max(0, 1 - epoch / 3)), "epoch"),
    "a tenth each epoch": (lambda o: lr_scheduler.StepLR(o, 1), "epoch"),
}


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_is_reported_at_the_wrong_interval_only(name, interval):
    make, meant = SCHEDULES[name]
    found = checks(lambda guards: fit(guards, scheduled(make, interval), **UNVALIDATED))
    assert found == (set() if interval == meant else {SCHEDULE})


@draws(SCHEDULE)
def test_a_length_in_batches_under_gradient_accumulation(guards):
    fit(guards, scheduled(cosine(STEPS), "step"), accumulate_grad_batches=2, **UNVALIDATED)


@draws()
def test_warm_restarts(guards):
    model = scheduled(lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3), "step")
    fit(guards, model, **UNVALIDATED)


@draws()
def test_the_start_of_a_longer_schedule(guards):
    fit(guards, scheduled(cosine(100), "epoch"), **UNVALIDATED)


@pytest.mark.parametrize(("first", "found"), [(2, {SCHEDULE}), (4, set())])
def test_a_resume_that_lengthens_the_schedule(first, found):
    data, saver = Data(*splits()), keep_best(None)
    fit([], scheduled(cosine(first), "epoch"), data, [saver], max_epochs=2)

    def program(guards):
        model = scheduled(cosine(4), "epoch")
        fit(guards, model, data, [keep_best(None)], saver.best_model_path, max_epochs=4)

    assert checks(program) == found
