"""A weight decay that reaches no parameter, and healthy look-alikes."""

import pytest
import torch
from torch.optim import Adam, AdamW

from heldout_callbacks import Guards, decay_groups
from tests.guards.programs import (
    LR,
    Classifier,
    alarms,
    draws,
    fit,
)


def with_setting(optimizer, penalty=0.0):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            loss = self.step(batch, "train")
            return loss + penalty * self.net[0].weight.square().sum() if penalty else loss

    model = Model(optimizer=optimizer)
    model.hparams.weight_decay = 0.05
    return model


@draws("decay-not-applied")
def test_decay_setting_never_passed_on(guards):
    fit(guards, with_setting(lambda module: Adam(module.parameters(), LR)), max_epochs=1)


@draws()
def test_decay_setting_used_as_a_penalty(guards):
    fit(guards, with_setting(lambda module: Adam(module.parameters(), LR), 0.05), max_epochs=1)


@draws("decay-not-applied")
def test_decayed_group_is_empty(guards):
    def optimizer(module):
        return AdamW([{"params": []}, {"params": module.parameters(), "weight_decay": 0}], LR)

    fit(guards, Classifier(optimizer=optimizer), max_epochs=1)


@draws()
def test_a_decay_too_small_to_matter(guards):
    fit(guards, Classifier(optimizer=lambda m: Adam(m.parameters(), LR, weight_decay=1e-8)))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_muon_beside_adamw():
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.step(batch, "train"))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            hidden = self.net[0].weight
            rest = (p for p in self.parameters() if p is not hidden)
            return torch.optim.Muon([hidden], LR), AdamW(decay_groups(self, 0.05, only=rest), LR)

    model, guards = Model(), Guards()
    model.automatic_optimization = False
    assert alarms(lambda callbacks: fit(callbacks, model), guards) == []
    decayed = {row["weight_decay"]: row["names"] for row in guards.decay_groups}
    assert (decayed[0.1], decayed[0.05]) == (["net.0.weight"], ["net.4.weight"])
