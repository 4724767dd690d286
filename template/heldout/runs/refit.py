"""Train a chosen run again on its training and validation rows together."""

from typing import Any

from heldout import recipe as recipes
from heldout.errors import UserError
from heldout.files import Place, write_parquet
from heldout.module import Module
from heldout.runs.parts import data_of, module_class
from heldout.runs.store import ancestry, reference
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
        "wandb.refit_of": str(run.path.resolve()),
        "trainer.max_epochs": summary["best_epoch"] + 1,
        "threshold": summary.get("threshold", {}).get("value", "auto"),
    }
    if not summary["best_step"]:  # a pretrained network that fine-tuning did not improve
        changes |= {"optimizer.lr_scale": 0.0, "trainer.max_steps": 1}
    # This refuses changed data, and leaves out any rows that were added since.
    data: Any = data_of(run, recipe)
    if "first_split" not in run.splits.column_names:  # the rows it left out are not recorded
        changes["data.fraction"] = 1.0

    def keep_reference(refitted: Run) -> None:
        """A refit holds no rows out, so `evaluate` looks for changes with the earlier model."""
        if not issubclass(module_class(recipe), Module):
            return
        ancestry.link(run.best, refitted.path / reference.CHECKPOINT)
        if (run.path / reference.FILE).exists():
            ancestry.link(run.path / reference.FILE, refitted.path / reference.FILE)
        else:
            write_parquet(refitted.path / reference.FILE, reference.load(run))

    cache = data.prepared.pinned()
    return train(recipes.changed(recipe, changes), out, cache=cache, on_created=keep_reference)
