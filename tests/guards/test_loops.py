"""Training loops that use no Lightning Trainer, each fault beside its healthy look-alikes."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset

from tests.guards.loops import alarms_of, evaluate, loaders, loop, loss_of, usual_step, watch
from tests.guards.programs import BATCH, LR, Jittered, Layer, mlp, regularised, splits, table

STEPS = 12  # of three epochs


def draws(*checks):
    def make_test(program):
        def test():
            assert alarms_of(program) == set(checks)

        return test

    return make_test


def test_a_healthy_loop_is_quiet_and_says_what_was_not_checked():
    found, not_checked = watch(loop)
    assert found == {} and list(not_checked) == ["selection", "near-copies"]


# ----------------------------------------------------------------------------- modes


@draws("dropout-in-eval", "batchnorm-learns-in-eval")
def test_eval_is_never_called():
    loop(score=torch.no_grad()(lambda net, val: [loss_of(net, batch) for batch in val]))


@draws("dropout-off-in-training", "batchnorm-off-in-training")
def test_train_is_never_called_again():
    loop(wake=False)


@draws("dropout-off-in-training")
def test_eval_mode_from_late_in_a_long_epoch():
    def step(net, optimizer, batch, index):
        usual_step(net.train(index < 90), optimizer, batch, index)

    data = [DataLoader(rows, size) for rows, size in zip(splits(), (1, BATCH), strict=False)]
    loop(mlp(nn.Dropout(0.2)), data, step, epochs=1)


def test_evaluation_with_autograd_on_is_a_note():
    found, _ = watch(lambda: loop(score=lambda net, val: [net.eval()(x) for x, _ in val]))
    assert found == {"autograd-in-eval": "note"}


@draws("dropout-in-eval")
def test_a_reloaded_model_is_tested_in_train_mode():
    data, reloaded = loaders(), mlp(nn.Dropout(0.2))
    reloaded.load_state_dict(loop(mlp(nn.Dropout(0.2)), data).state_dict())
    for batch in data[2]:
        loss_of(reloaded, batch)


@pytest.mark.parametrize(("mode", "found"), [(True, {"dropout-in-eval"}), (False, set())])
def test_a_loop_without_loaders(mode, found):
    def program():
        (x, y), net = table(), mlp(nn.Dropout(0.2))
        optimizer = Adam(net.parameters(), LR)
        for _ in range(40):
            usual_step(net, optimizer, (x[:192], y[:192]), 0)
        with torch.no_grad():
            (net.train(mode)(x[192:]).argmax(1) == y[192:]).float().mean()

    assert alarms_of(program) == found


@draws()
def test_a_teacher_and_pseudo_labels_are_no_evaluation():
    teacher = regularised()

    def step(net, optimizer, batch, index):
        with torch.no_grad():
            labels = (teacher(batch[0]) + net(batch[0])).argmax(1)
        usual_step(net, optimizer, (batch[0], labels), index)

    loop(step=step)


@draws()
def test_q_learning_acts_and_bootstraps_in_train_mode():
    net = mlp(nn.Dropout(0.1))
    target, optimizer = copy.deepcopy(net), Adam(net.parameters(), LR)
    for _ in range(STEPS):
        state, following = torch.randn(2, BATCH, 8)
        with torch.no_grad():
            net(state[:1]).argmax().item()
            wanted = target(following).gather(1, net(following).argmax(1, keepdim=True))
        optimizer.zero_grad()
        F.smooth_l1_loss(net(state)[:, :1], wanted).backward()
        optimizer.step()


@pytest.mark.parametrize(("in_time", "found"), [(True, set()), (False, {"gradients-not-cleared"})])
def test_a_gan_that_previews_in_train_mode(in_time, found):
    assert alarms_of(lambda: gan(in_time)) == found


def gan(clears_in_time):
    generator = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    critic = mlp(nn.Dropout(0.2))
    for_generator, for_critic = Adam(generator.parameters()), Adam(critic.parameters())
    train = loaders()[0]
    for _ in range(3):
        for x, _ in train:
            fake = generator(torch.randn(BATCH, 4))
            if clears_in_time:
                for_critic.zero_grad()
            critic(x).mean().backward()
            critic(fake.detach()).mean().neg().backward()
            for_critic.step()
            for_critic.zero_grad()
            for_generator.zero_grad()
            critic(fake).mean().backward()
            for_generator.step()
        with torch.no_grad():
            generator(torch.randn(4, 4))


@draws()
def test_a_policy_samples_one_action():
    def forward(layer, x):
        return torch.distributions.Normal(x, x.exp()).rsample()

    loop(nn.Sequential(mlp(), Layer(forward)), score=lambda net, _: net.eval()(torch.ones(1, 8)))


@draws("weights-learn-in-eval")
def test_validation_steps_the_optimizer_too():
    net, (train, val, _) = mlp(), loaders()
    optimizer = Adam(net.parameters(), LR)
    for loader in (train, val, train, val):
        net.train(loader is train)
        for batch in loader:
            usual_step(net, optimizer, batch, 0)


@draws()
def test_statistics_recomputed_on_the_training_loader():
    data = loaders()
    net = loop(data=data)
    torch.optim.swa_utils.update_bn(data[0], net)


@draws()
def test_evaluation_adapts_a_throwaway_copy():
    def score(net, val):
        for batch in val:
            twin = copy.deepcopy(net).train()
            usual_step(twin, SGD(twin.parameters(), LR), batch, 0)

    loop(score=score)


@pytest.mark.parametrize(("batch_first", "found"), [(True, set()), (False, {"rows-interact"})])
def test_a_recurrent_layer_that_runs_along_the_batch(batch_first, found):
    def forward(layer, x):
        return layer.rnn(x.view(len(x), 4, 4))[0].flatten(1)

    net = mlp(Layer(forward, rnn=nn.GRU(4, 4, batch_first=batch_first)))
    assert alarms_of(lambda: loop(net)) == found


@draws("rows-interact")
def test_softmax_over_the_batch():
    net = nn.Sequential(mlp(), nn.LogSoftmax(0))
    loop(net)


@draws()
def test_contrastive_logits_mix_rows_on_purpose():
    loop(nn.Sequential(mlp(), Layer(lambda s, x: x @ x[1:].T)))


@draws()
def test_a_graph_mixes_rows_on_purpose():
    adjacency = torch.rand(BATCH, BATCH) / BATCH
    loop(mlp(Layer(lambda s, x: x + adjacency @ x)))


@draws("random-in-eval")
def test_a_mask_drawn_by_numpy():
    loop(mlp(Layer(lambda s, x: x * torch.tensor(np.random.rand(*x.shape) > 0.3))))


# ------------------------------------------------------------------------- gradients


def never_cleared(net, optimizer, batch, index):
    loss_of(net, batch).backward()
    optimizer.step()


def cleared_too_late(net, optimizer, batch, index):
    loss_of(net, batch).backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()


def never_stepped(net, optimizer, batch, index):
    optimizer.zero_grad()
    loss_of(net, batch).backward()


def cleared_in_every_batch(net, optimizer, batch, index):
    never_stepped(net, optimizer, batch, index)
    if index % 2:
        optimizer.step()


def accumulated(net, optimizer, batch, index):
    loss_of(net, batch).backward()
    if index % 2:
        nn.utils.clip_grad_value_(net.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def adversarial(net, optimizer, batch, index):
    x = batch[0].requires_grad_()
    loss_of(net, (x, batch[1])).backward()
    usual_step(net, optimizer, (x.detach() + 0.1 * x.grad.sign(), batch[1]), index)


def with_a_gradient_penalty(net, optimizer, batch, index):
    loss = loss_of(net, batch)
    slopes = torch.autograd.grad(loss, list(net.parameters()), create_graph=True)
    optimizer.zero_grad()
    (loss + sum(slope.square().sum() for slope in slopes)).backward()
    optimizer.step()


STEP_FUNCTIONS = {
    never_cleared: {"gradients-not-cleared"},
    cleared_too_late: {"gradients-discarded", "parameter-never-learns"},
    never_stepped: {"parameter-never-learns"},
    cleared_in_every_batch: {"gradients-discarded"},
    accumulated: set(),
    adversarial: set(),
    with_a_gradient_penalty: set(),
}


@pytest.mark.parametrize("step", STEP_FUNCTIONS)
def test_a_step_applies_the_gradients_since_the_last(step):
    assert alarms_of(lambda: loop(mlp(), step=step)) == STEP_FUNCTIONS[step]


@draws("parameter-not-optimized")
def test_a_second_network_is_left_out_of_the_optimizer():
    head = nn.Linear(2, 2)
    loop(mlp(), step=lambda net, *rest: usual_step(lambda x: head(net(x)), *rest))


@pytest.mark.parametrize(
    ("length", "interval", "severity"),
    [
        (STEPS, "step", None),
        (3, "epoch", None),
        (100, "epoch", "note"),
        (STEPS, "epoch", "warning"),
        (3, "step", "warning"),
        (STEPS, "never", "warning"),
    ],
)
def test_a_schedule_ends_with_the_run(length, interval, severity):
    def schedule(optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, length), interval

    found, _ = watch(lambda: loop(mlp(), epochs=3, schedule=schedule))
    assert found.get("schedule-mismatch") == severity


# ---------------------------------------------------------------------- best weights


@pytest.mark.parametrize(
    ("keep", "loads", "found"),
    [(copy.deepcopy, True, False), (dict, True, True), (copy.deepcopy, False, True)],
)
def test_the_weights_that_were_kept_are_the_ones_tested(keep, loads, found):
    def program():
        data, kept = loaders(), []

        def score(net, val):
            evaluate(net, val)
            if len(kept) < 2:
                kept.append(keep(net.state_dict()))

        net = loop(data=data, score=score, epochs=4)
        if loads:
            net.load_state_dict(kept[-1])
        evaluate(net, data[2])

    assert alarms_of(program) == ({"last-weights-tested"} if found else set())


# --------------------------------------------------------------------------- loaders


@draws("validation-in-training")
def test_the_validation_loader_is_built_on_the_training_set():
    train, _, test = loaders()
    evaluate(loop(data=(train, DataLoader(train.dataset, BATCH))), test)


@draws("validation-in-training")
def test_overlapping_splits():
    rows = TensorDataset(*table())
    parts = Subset(rows, range(160)), Subset(rows, range(128, 192))
    loop(data=[DataLoader(part, BATCH) for part in parts])


@pytest.mark.parametrize(("start", "found"), [(96, {"validation-in-training"}), (128, set())])
def test_a_look_at_the_loaders_before_training_is_no_pass(start, found):
    def program():
        rows, net = TensorDataset(*table()), mlp()
        train, val = (
            DataLoader(Subset(rows, part), 16) for part in (range(128), range(start, 192))
        )
        optimizer = Adam(net.parameters(), LR)
        sum(y.sum() for _, y in train)
        shown = iter(val)
        net.eval()(next(shown)[0])
        for _ in range(2):
            for batch in train:
                usual_step(net.train(), optimizer, batch, 0)
            evaluate(net, val)

    assert alarms_of(program) == found


@draws()
def test_training_rows_are_scored_beside_validation_rows():
    data = loaders()
    unshuffled = DataLoader(data[0].dataset, 64)
    net = loop(data=data, score=lambda net, val: [evaluate(net, x) for x in (unshuffled, val)])
    evaluate(net, data[0])


@draws()
def test_each_fold_is_a_run_of_its_own():
    rows = TensorDataset(*table())
    for val in torch.arange(len(rows)).chunk(3):
        train = [row for row in range(len(rows)) if row not in val]
        loop(data=[DataLoader(Subset(rows, part), BATCH) for part in (train, val.tolist())])


@pytest.mark.parametrize(("advances", "found"), [(True, set()), (False, {"epochs-repeat"})])
def test_a_sampler_that_is_never_told_the_epoch(advances, found):
    def program():
        train, val, _ = splits()
        sampler = DistributedSampler(train, 1, 0)

        def score(net, val):
            evaluate(net, val)
            sampler.set_epoch(sampler.epoch + advances)

        loop(data=(DataLoader(train, BATCH, sampler=sampler), DataLoader(val, BATCH)), score=score)

    assert alarms_of(program) == found


@draws()
def test_a_shuffled_loader_of_one_graph():
    loop(data=(DataLoader([table()], None, shuffle=True), DataLoader([table()], None)))


class OwnGenerator(Dataset):
    def __init__(self, rows):
        self.rows, self.generator = rows, np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x + self.generator.normal(), y


@pytest.mark.parametrize(("wrap", "found"), [(OwnGenerator, {"epochs-repeat"}), (Jittered, set())])
def test_workers_that_begin_each_epoch_with_one_random_state(wrap, found):
    def program():
        train, val, _ = splits()
        augmented = DataLoader(wrap(train), BATCH, shuffle=True, num_workers=1)
        loop(data=(augmented, DataLoader(val, BATCH)))

    assert alarms_of(program) == found


# ------------------------------------------------------------------- nothing changes


def traced_and_scripted():
    net, x = loop(), torch.randn(4, 8)
    return torch.jit.script(torch.jit.trace(net, x))(x), net(x)


def compiled():
    torch.compiler.reset()
    return loop(torch.compile(regularised(), backend="eager")).state_dict()


def stateful_under_autocast():
    seen = []

    def forward(layer, x):
        seen.append(len(x))
        layer.calls += 1
        layer.trace.add_(x.detach().float().mean())
        return x * (1 + 1e-3 * layer.calls + 1e-9 * random.random()) + layer.trace

    random.seed(0)
    net = mlp(Layer(forward, calls=0, trace=torch.zeros(())))
    with torch.autocast("cpu", torch.bfloat16):
        loop(net)
    return net.state_dict(), net[1].calls, seen, random.random()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("program", [traced_and_scripted, compiled, stateful_under_autocast])
def test_watching_changes_nothing_and_leaves_nothing(program):
    outcomes = []
    watch(lambda: outcomes.append((program(), torch.get_rng_state())))
    torch.manual_seed(0)
    torch.testing.assert_close(outcomes[0], (program(), torch.get_rng_state()), rtol=0, atol=0)
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert not hasattr(DataLoader.__iter__, "__wrapped__")


# ------------------------------------------------------------------------ frameworks


class Careless(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, labels=None):
        logits = self.net(F.dropout(x, 0.5))
        return logits if labels is None else (F.cross_entropy(logits, labels), logits)


def under_accelerate(net, train, val):
    from accelerate import Accelerator

    loop(net, Accelerator(cpu=True).prepare(DataLoader(train, BATCH), DataLoader(val, BATCH)))


def under_fabric(net, train, val):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu")
    data = fabric.setup_dataloaders(DataLoader(train, BATCH), DataLoader(val, BATCH))
    loop(fabric.setup(net), data)


def under_transformers(net, train, val):
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        "out",
        num_train_epochs=2,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    train, val = ([{"x": x, "labels": y} for x, y in rows] for rows in (train, val))
    Trainer(net, settings, train_dataset=train, eval_dataset=val).train()


@pytest.mark.parametrize("framework", [under_accelerate, under_fabric, under_transformers])
def test_other_frameworks(framework):
    train, val, _ = splits()
    found = alarms_of(lambda: framework(Careless(), train, Subset(train, range(32)) + val))
    assert found == {"dropout-in-eval", "validation-in-training"}
