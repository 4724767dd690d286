import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from sklearn.metrics import r2_score, roc_auc_score

from heldout.analysis.study.crossfit import CrossFit
from heldout.analysis.study.scorer import Scorer
from heldout.callbacks.evaluation import Evaluation
from heldout.runs.reloaded import ReloadedRun
from heldout.scoring import stats
from tests.runs.samples import fit, write_table

NOISY = {"optimizer.lr": 0.3, "optimizer.schedule": "constant", "trainer.max_epochs": 10}


class EveryEpoch(Callback):
    def __init__(self):
        self.outputs = []

    def on_validation_end(self, trainer, module):
        results = Evaluation.of(trainer).latest["val"]
        self.target = results.target
        self.outputs.append(results.outputs.flatten())


@pytest.mark.parametrize("metric", ["auroc", "r2"])
def test_each_half_is_scored_at_the_epoch_that_the_other_half_chose(metric):
    write_table(labels=("no", "yes") if metric == "auroc" else None)
    seen = EveryEpoch()
    run = fit("run", NOISY, callbacks=[CrossFit(), seen])
    trained = ReloadedRun(run, run.recipe)
    second = torch.from_numpy(stats.second_half(stats.blocks(trained.subsets.groups("val"))))
    outputs, target, loss = torch.stack(seen.outputs), seen.target, trained.module.loss
    by_first, by_second = (
        int(np.argmin([loss(epoch[half], target[half]) for epoch in outputs]))
        for half in (~second, second)
    )
    assert by_first != by_second
    crossed = torch.where(second, outputs[by_first], outputs[by_second])
    if metric == "auroc":
        expected = np.mean([roc_auc_score(target[h], crossed[h]) for h in (second, ~second)])
    else:
        expected = r2_score(target, crossed)
    scored = Scorer(metric, True, run.recipe.stopping)(run, None)
    assert scored.score == pytest.approx(expected, abs=1e-5)
    assert scored.pseudo_values.mean() == pytest.approx(expected, abs=1e-5)
    assert Scorer("loss", False, run.recipe.stopping)(run, None).score > run.summary["val"]["loss"]
