"""Test rows that were used before, and scores that do not count each row once."""

import copy
import pickle
import random

import lightning
import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

from heldout_callbacks import Guards, LeakageCheck, ledger
from tests.guards.feeds import Idle, cut, feed, trainer
from tests.guards.programs import (
    BATCH,
    ROWS,
    SIZES,
    Classifier,
    Data,
    Jittered,
    alarms,
    at_random,
    draws,
    evaluate_best,
    fit,
    fit_and_test,
    fit_one_epoch,
    keep_best,
    mlp,
    splits,
    table,
)

CHANGE, DROPPED, TWICE = "evaluation-inputs-change", "rows-dropped", "rows-counted-twice"


class Resplit(Data):
    """Splits anew in every setup()."""

    def __init__(self, seed=None):
        super().__init__(None, None, None)
        self.rows, self.seed = TensorDataset(*table()), seed

    def setup(self, stage):
        generator = torch.Generator().manual_seed(self.seed) if self.seed else None
        self.train_set, self.val_set, self.test_set = random_split(self.rows, SIZES, generator)


class Stream(data.IterableDataset):
    def __init__(self, rows, shared=False):
        self.rows, self.shared = rows, shared

    def __iter__(self):
        worker = data.get_worker_info()
        part = slice(worker.id, None, worker.num_workers) if worker and self.shared else slice(None)
        return zip(*self.rows[part], strict=True)


def fit_candidate(guards, parts, rate):
    model = Classifier(mlp(torch.nn.Dropout(rate)))
    return fit_one_epoch(guards, model, Data(*parts), [keep_best(folder=f"rate_{rate}")])


def folds(count=3):
    rows, order = TensorDataset(*table()), torch.randperm(ROWS)
    for fold in range(count):
        test, val, *train = order.roll(-fold * ROWS // 4).chunk(4)
        yield [Subset(rows, part.tolist()) for part in (torch.cat(train), val, test)]


# ------------------------------------------------------------ test rows used before


@draws("test-in-validation")
def test_validation_is_test_loader(guards):
    class Module(Data):
        def val_dataloader(self):
            return self.test_dataloader()

    fit_and_test(guards, data=Module(*splits()), max_epochs=1)


@draws("test-in-validation")
def test_test_set_as_a_second_validation_loader(guards):
    train, val, test = cut(*table())
    feed(
        guards,
        train,
        [DataLoader(val, BATCH), DataLoader(copy.deepcopy(test), BATCH)],
        test,
        selects=True,
    )


@draws("test-in-validation")
def test_the_same_rows_of_few_values(guards):
    train, val, _ = cut(torch.randint(2, (ROWS, 4)), torch.randint(2, (ROWS,)))
    feed(guards, train, val, copy.deepcopy(val), selects=True)


def test_shared_validation_and_test_rows_are_a_note_where_nothing_selects():
    train, val, _ = cut(*table())
    check = LeakageCheck()
    assert alarms(lambda guards: feed(guards, train, val, copy.deepcopy(val)), check) == []
    assert [(f.check, f.severity) for f in check.findings] == [("test-in-validation", "note")]


@pytest.mark.parametrize("unlocked", [True, False])
def test_training_and_validation_rows_scored_by_test_are_no_leak_and_no_look(unlocked):
    def program(guards):
        run = fit(guards, max_epochs=1)
        for rows in (run.datamodule.train_set, run.datamodule.val_set):
            run.test(run.lightning_module, DataLoader(rows, 20), verbose=False)

    assert alarms(program, Guards(unlock_test=unlocked)) == []
    assert not ledger.ledger_path().exists()


@draws("test-in-validation")
def test_test_loader_passed_to_validate(guards):
    run = fit_one_epoch(guards, callbacks=[keep_best()])
    run.validate(dataloaders=run.datamodule.test_dataloader(), ckpt_path="best", verbose=False)


@draws()
def test_validating_on_validation_and_training_rows(guards):
    run = fit_one_epoch(guards, callbacks=[keep_best()])
    for loader in (run.datamodule.val_dataloader(), run.datamodule.train_dataloader()):
        run.validate(dataloaders=loader, ckpt_path="best", verbose=False)
    evaluate_best(run)


@draws("test-in-training")
def test_test_rows_appended_to_training(guards):
    train, val, test = cut(*table())
    feed(guards, train + Subset(copy.deepcopy(test), range(6)), val, test)


@draws("test-in-training")
def test_test_rows_disguised_by_augmentation(guards):
    train, val, test = splits()
    feed(guards, Jittered(Jittered(train + test)), val, test)


@draws("test-in-training")
def test_samplers_that_overlap(guards):
    rows = TensorDataset(*table())
    parts = range(128), range(128, 192), range(100, 128)
    feed(guards, *(DataLoader(rows, 8, sampler=data.SubsetRandomSampler(p)) for p in parts))


@draws()
def test_samplers_that_share_a_dataset(guards):
    rows, parts = TensorDataset(*table()), torch.randperm(ROWS).split(SIZES)
    feed(guards, *(DataLoader(rows, 8, sampler=data.SubsetRandomSampler(p)) for p in parts))


@draws("test-in-training")
def test_resplit_between_fit_and_test(guards):
    fit_and_test(guards, data=Resplit(), max_epochs=1)


@draws()
def test_seeded_split_drawn_for_each_stage(guards):
    fit_and_test(guards, data=Resplit(seed=1))


@pytest.mark.skipif(lightning.__version__[:4] == "2.2.", reason="it restores no callback to test")
@pytest.mark.parametrize(("seed", "found"), [(None, ["test-in-training"]), (1, [])])
def test_a_checkpoint_remembers_its_rows_for_another_script(seed, found):
    module = Resplit(seed)
    fit([LeakageCheck()], data=module, max_epochs=1).save_checkpoint(path := "after.ckpt")
    torch.load(path, weights_only=True)

    def program(guards):
        trainer(guards).test(Classifier(), module, ckpt_path=path, verbose=False)

    assert [finding.check for finding in alarms(program, LeakageCheck())] == found


@pytest.mark.parametrize(("seed", "found"), [(None, ["split-redrawn"]), (1, [])])
def test_split_redrawn_on_resume(seed, found):
    module, saver = Resplit(seed), keep_best(save_last=True)
    fit([LeakageCheck()], data=module, callbacks=[saver], max_epochs=1)

    def program(guards):
        fit(guards, data=module, callbacks=[keep_best()], ckpt_path=saver.last_model_path)

    assert [finding.check for finding in alarms(program, LeakageCheck())] == found


@draws("split-redrawn")
def test_folds_that_go_on_from_the_same_weights(guards):
    model = Idle()
    for train, val, _ in folds():
        trainer(guards).fit(model, DataLoader(train, BATCH), DataLoader(val, BATCH))


@draws()
def test_folds_that_reset_the_weights(guards):
    model = Idle()
    for train, val, _ in folds():
        torch.nn.init.normal_(model.weight)
        trainer(guards).fit(model, DataLoader(train, BATCH), DataLoader(val, BATCH))


@draws()
def test_an_earlier_fold_loaded_back_into_the_same_module(guards):
    model, kept = Idle(), []
    for train, val, test in folds():
        torch.nn.init.normal_(model.weight)
        trainer(guards).fit(model, DataLoader(train, BATCH), DataLoader(val, BATCH))
        kept.append((copy.deepcopy(model.state_dict()), DataLoader(test, BATCH)))
    model.load_state_dict(kept[0][0])
    trainer(guards).test(model, kept[0][1], verbose=False)


@draws()
def test_folds_all_fitted_and_then_each_tested(guards):
    runs = [
        fit(guards, data=Data(*parts), callbacks=[keep_best(folder=str(number))], max_epochs=1)
        for number, parts in enumerate(folds())
    ]
    for run in runs:
        evaluate_best(run)


@draws()
def test_refit_on_training_and_validation_rows(guards):
    train, val, test = splits()
    feed(guards, train, val)
    feed(guards, train + val, None, test)


@draws("test-set-reused")
def test_sweep_tests_every_run(guards):
    parts = splits()
    for rate in (0.1, 0.3, 0.5):
        evaluate_best(fit_candidate(guards, parts, rate))


@draws()
def test_sweep_then_one_test(guards):
    parts = splits()
    runs = [fit_candidate(guards, parts, rate) for rate in (0.1, 0.3, 0.5)]
    evaluate_best(min(runs, key=lambda run: run.checkpoint_callback.best_model_score))


@draws()
def test_held_out_rows_built_late(guards):
    train, val, test = splits()

    class Module(Data):
        def setup(self, stage):
            if stage == "test":
                self.final_rows = test

        def test_dataloader(self):
            return DataLoader(self.final_rows, BATCH)

    fit_and_test(guards, data=Module(train, val, None))


# ------------------------------------------------------------- inputs that change


@draws(CHANGE)
def test_augmentation_on_validation(guards):
    fit(guards, data=Data(*at_random(Jittered(TensorDataset(*table())))))


@draws(CHANGE)
def test_augmentation_on_test_only(guards):
    train, val, test = splits()
    feed(guards, train, val, Jittered(test))


@draws(CHANGE)
def test_rare_flips_on_shuffled_validation(guards):
    def flipping(rows):
        return torch.stack([x.flip(0) if random.random() < 0.3 else x for x, _ in rows])

    random.seed(0)
    train, val, _ = splits()
    loader = DataLoader(val, BATCH, shuffle=True, collate_fn=flipping)
    feed(guards, train, loader, num_sanity_val_steps=0)


@draws()
def test_augmentation_on_train_only(guards):
    train, val, test = at_random(TensorDataset(*table()))
    fit_and_test(guards, data=Data(Jittered(train), val, test))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"limit_val_batches": 1},
        {"limit_val_batches": 0},
        {"limit_train_batches": 1, "check_val_every_n_epoch": 2},
        {"val_check_interval": 1, "reload_dataloaders_every_n_epochs": 1},
        {"overfit_batches": 1},
        {"fast_dev_run": True},
        {"max_steps": 2},
        {"precision": "64-true"},
    ],
    ids=str,
)
def test_shuffled_evaluation_and_short_runs_are_no_fault(options):
    def program(guards):
        feed(guards, *(DataLoader(rows, 20, shuffle=True) for rows in splits()), **options)

    assert alarms(program) == []


# ------------------------------------------------------ rows dropped or counted twice


@draws(DROPPED)
def test_last_test_batch_dropped(guards):
    class Module(Data):
        def test_dataloader(self):
            return DataLoader(self.test_set, 48, drop_last=True)

    fit_and_test(guards, data=Module(*splits()), max_epochs=1)


@draws()
def test_drop_last_that_drops_only_training_rows(guards):
    train, val, test = splits()
    loaders = [DataLoader(rows, BATCH, drop_last=True) for rows in (val, test)]
    feed(guards, DataLoader(train, 48, drop_last=True), *loaders)


@draws(DROPPED)
def test_home_made_sampler_forgets_the_last_rows(guards):
    train, val, _ = splits()
    batches = [list(range(start, start + 20)) for start in (0, 20, 40)]
    feed(guards, train, DataLoader(val, batch_sampler=batches))


@draws(DROPPED)
def test_a_limit_left_on_the_test_set(guards):
    feed(guards, *splits(), limit_test_batches=1)


@draws(TWICE)
def test_validation_oversampled(guards):
    train, val, _ = splits()
    feed(guards, train, val + Subset(val, range(10)))


@draws(TWICE)
def test_test_rows_drawn_with_replacement(guards):
    train, val, test = splits()
    sampler = data.WeightedRandomSampler(torch.ones(64), 64)
    feed(guards, train, val, DataLoader(test, BATCH, sampler=sampler))


@pytest.mark.parametrize(("shared", "found"), [(False, [TWICE]), (True, [])])
def test_workers_that_each_read_a_whole_stream(shared, found):
    def program(guards):
        train, val, _ = cut(*table())
        loader = DataLoader(Stream(val, shared), BATCH, num_workers=2)
        feed(guards, train, loader, max_epochs=1, num_sanity_val_steps=0)

    assert [finding.check for finding in alarms(program)] == found


# ------------------------------------------------------------------ nothing changes


def test_one_shot_iterators_reach_the_model_whole():
    def steps(guards):
        counted = []

        class Counting(Idle):
            def training_step(self, batch):
                counted.append(len(batch[0]))
                return super().training_step(batch)

            def validation_step(self, batch):
                counted.append(len(batch[0]))

            test_step = validation_step

        train, val, test = ((batch for batch in DataLoader(rows, 10)) for rows in splits())
        run, model = trainer(guards), Counting()
        run.fit(model, train, val)
        run.test(model, test, verbose=False)
        return counted

    guards = Guards(unlock_test=True)
    assert steps([guards]) == steps([])
    assert not [finding for finding in guards.findings if finding.severity != "note"]


def test_random_states_end_the_same():
    def states(guards):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        run = fit_one_epoch(guards, callbacks=[keep_best()])
        run.validate(dataloaders=run.datamodule.train_dataloader(), ckpt_path="best", verbose=False)
        evaluate_best(run)
        return torch.rand(()).item(), np.random.random(), random.random()

    assert states([LeakageCheck()]) == states([])


def test_a_used_check_can_be_sent_to_another_process():
    check = LeakageCheck(allow=["near-copies"])
    feed([check], *splits())
    assert pickle.loads(pickle.dumps(check)).reporter.allow == ("near-copies",)


@draws()
def test_several_random_views_of_each_row(guards):
    def views(rows):
        x, y = data.default_collate(rows)
        return (x + torch.randn_like(x), x + torch.randn_like(x), x), y

    feed(guards, *cut(torch.rand(ROWS, 3, 4, 4), torch.randint(2, (ROWS,)))[:2], collate=views)
