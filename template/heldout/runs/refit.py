"""Train a chosen run again on its training and validation rows together."""

import shutil

from heldout import recipe as recipes
from heldout.errors import UserError
from heldout.files import Place, write_parquet
from heldout.module import Module
from heldout.runs.parts import module_class
from heldout.runs.store import reference
from heldout.runs.store.folder import Run
from heldout.runs.train import to_train_again, train


def refit(path: Place, out: Place | None = None) -> Run:
    """A new run of as many epochs as this one needed to reach its best, with its threshold."""
    run = Run.open(path)
    summary, recipe = run.summary, to_train_again(run, {})
    if summary["status"] != "finished":
        raise UserError(f"{run} has not finished.\n  Continue it with: heldout resume {run}")
    if recipe.datamodule or not summary["val"]:
        raise UserError(
            f"{run} has no validation rows that heldout can add to its training rows.\n"
            "  Refit a run that was validated on data.source."
        )
    changes = {
        "name": f"{recipe.name}-refit",
        "data.validation": "train",
        "trainer.max_epochs": summary["best_epoch"] + 1,
        "threshold": summary.get("threshold", {}).get("value", "auto"),
    }
    if not summary["best_step"]:  # a pretrained network that fine-tuning did not improve
        changes |= {"optimizer.lr_scale": 0.0, "trainer.max_steps": 1}
    refitted = train(recipes.changed(recipe, changes), out)
    # It has no held-out rows of its own, so `evaluate` looks for changes with the earlier model.
    if issubclass(module_class(recipe), Module):
        write_parquet(refitted.path / reference.FILE, reference.load(run))
        shutil.copyfile(run.best, refitted.path / reference.CHECKPOINT)
    return refitted
