"""The commands as functions. Recipe keys are given as `seed=1`, `data={"target": "y"}` or dotted.

Each function imports its code last, so that a mistake in a recipe is reported before torch loads.
The first line of its docstring is also the command's summary in `--help`.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.errors import UserError
from heldout.files import Place
from heldout.startup import importing

if TYPE_CHECKING:
    import pyarrow as pa
    from lightning.pytorch import LightningModule

    from heldout.analysis.audit.run import Audit
    from heldout.analysis.compare.run import Comparison
    from heldout.analysis.diagnose.run import Diagnosis
    from heldout.analysis.evaluate.run import Evaluated
    from heldout.analysis.study.arms import Vary
    from heldout.analysis.study.results import Study
    from heldout.config.schema import Recipe
    from heldout.runs.store.folder import Run

RESUMED_BY = {
    "study": "heldout.analysis.study.run",
    "tune": "heldout.analysis.tune.run",
    "diagnose": "heldout.analysis.diagnose.run",
}


def train(*recipes: Place, out: Place | None = None, **keys: Any) -> Run:
    """Train a model into a new run folder.

    Args:
        recipes: Names or paths of YAML recipes. Later ones override earlier ones.
        out: The run folder, absent or empty. By default, a new one under the project's runs/.
        keys: Overrides of recipe keys. `data.source` may be a DataFrame or an Arrow table, and
            `trainer.callbacks` may hold instances, which are used but cannot be recorded.

    Example:
        >>> heldout.train("table", data={"source": frame, "target": "churn"}, seed=1)
    """
    instances: list[Any] = []
    recipe = _recipe(recipes, keys, instances)
    with importing():
        from heldout.runs.train import train

    return train(recipe, out, callbacks=instances)


def resume(run: Place, **keys: Any) -> Run | Study | Diagnosis:
    """Continue a stopped run, study, search or diagnosis in its own folder.

    Args:
        run: Its folder.
        keys: For a run: `data.source` if the data has moved, `allow`, and other devices.

    Example:
        >>> heldout.resume("runs/first", trainer={"devices": 1})
    """
    if (Path(run) / "study.json").is_file():
        if keys:
            raise UserError("a study resumes as it was.\n  Leave the other flags out.")
        from heldout.analysis.study.folder import StudyFolder

        folder = StudyFolder.open(run)
        with importing():
            verb = import_module(RESUMED_BY[folder.record["request"]["verb"]])
        return verb.resume(folder)
    found = _run(run, begun=False)
    with importing():
        from heldout.runs.train import resume

    return resume(found, _dotted(keys))


def final(run: Place, reason: str | None = None, **keys: Any) -> Run:
    """Score the test set, once.

    Args:
        run: The chosen run, or its folder.
        reason: Why a used test set is scored again. It goes in the ledger of test-set scorings.
        keys: As for `resume`.

    Example:
        >>> heldout.final(run).summary["test"]
    """
    found = _run(run)
    with importing():
        from heldout.runs.final import final

    return final(found, reason, _dotted(keys))


def refit(run: Place, out: Place | None = None) -> Run:
    """Train a chosen run again, on its training and validation rows together.

    Args:
        run: The chosen run, or its folder. It gives the recipe and the number of epochs.
        out: The new run's folder.

    Example:
        >>> heldout.final(heldout.refit(run))
    """
    found = _run(run)
    with importing():
        from heldout.runs.refit import refit

    return refit(found, out)


def predict(run: Place, source: Any, out: Place | None = None) -> pa.Table:
    """Label new rows.

    Args:
        run: A run, or its folder.
        source: A file, a folder of images, a DataFrame, an Arrow table, or records as dicts.
        out: A .csv or .parquet file to write as well.

    Example:
        >>> heldout.predict(run, "new.csv").to_pandas()
    """
    found = _run(run)
    with importing():
        from heldout.runs.predict import predict

    return predict(found, source, out)


def evaluate(run: Place, source: Any, out: Place | None = None) -> Evaluated:
    """Score new data, and say why the score has changed.

    Args:
        run: A run, or its folder.
        source: As for `predict`, with or without labels.
        out: A folder for the HTML report.

    Example:
        >>> print(heldout.evaluate(run, "march.csv"))
    """
    found = _run(run)
    with importing():
        from heldout.analysis.evaluate.run import evaluate

    return evaluate(found, source, out)


def export(run: Place, out: Place) -> Path:
    """Write an sft run's best weights as a folder that `from_pretrained` loads.

    Args:
        run: A run of `sft`, or its folder. Any LoRA adapters are merged into the weights.
        out: The folder to write, absent or empty.

    Example:
        >>> AutoModelForCausalLM.from_pretrained(heldout.export(run, "my-model"))
    """
    found = _run(run)
    with importing():
        from heldout.runs.export import export

    return export(found, out)


def load(run: Place) -> LightningModule:
    """A run's best weights, on the CPU and in eval mode. Its `predict` takes raw rows.

    Args:
        run: A run, its folder, or one of its checkpoint files.

    Example:
        >>> heldout.load(run).predict({"age": 39, "plan": "Basic"})
    """
    with importing():
        from heldout.runs.parts import load
        from heldout.runs.predict import Predictor

    module = load(run)
    if not hasattr(module, "predict"):
        with suppress(UserError):  # heldout cannot read rows for a custom data module
            module.predict = Predictor(run, module).predict  # type: ignore[assignment]
    return module


def audit(*recipes: Place, against: Place | None = None, **keys: Any) -> Audit:
    """Check the data and the split, without training. Returns a list of findings.

    Args:
        recipes: As for `train`.
        against: A benchmark's file. Its rows that overlap the source's texts are in `.overlaps`.
        keys: As for `train`.

    Example:
        >>> for finding in heldout.audit("table", data={"source": "visits.csv", "target": "y"}):
        ...     print(finding)
    """
    recipe = _recipe(recipes, keys)
    with importing():
        from heldout.analysis.audit.run import audit

    return audit(recipe, against)


def study(
    *recipes: Place,
    vary: Vary = (),
    seeds: int = 5,
    folds: int | None = None,
    out: Place | None = None,
    metric: str | None = None,
    workers: int | None = None,
    tune_lr: bool = False,
    **keys: Any,
) -> Study:
    """Change one factor at a time, and say which changes help.

    Args:
        recipes: The baseline, as for `train`.
        vary: `{"model.dropout": [0, 0.3]}`, `"model.dropout=0,0.3"`, or a list of such strings.
        seeds: The number of runs for each arm, which is the baseline or one change to it.
        folds: Cross-validate with this many folds.
        out: A new folder, or that of a study to continue or extend.
        metric: The score to judge by, if not the task's own.
        workers: Runs at once. By default, one for each core or GPU.
        tune_lr: Choose the learning rate anew for each arm.
        keys: As for `train`.

    Example:
        >>> heldout.study("digits", vary={"model.dropout": [0, 0.5]}).winner
    """
    from heldout.analysis.study import arms

    callbacks: list[Any] = []
    recipe, changes = _recipe(recipes, keys, callbacks), arms.changes_of(vary)
    for change in changes:
        arms.plan(recipe, change)
    with importing():
        from heldout.analysis.study.publish import publish
        from heldout.analysis.study.run import study

    result = study(
        recipe,
        changes,
        seeds=seeds,
        folds=folds,
        out=out,
        metric=metric,
        workers=workers,
        tune_lr=tune_lr,
        callbacks=callbacks,
    )
    return publish(result)


def tune(
    *recipes: Place,
    search: Vary = (),
    trials: int = 40,
    seeds: int = 5,
    folds: int | None = None,
    out: Place | None = None,
    metric: str | None = None,
    workers: int | None = None,
    **keys: Any,
) -> Study:
    """Search for better settings, then test the winner against the baseline.

    Args:
        recipes: The baseline, as for `train`.
        search: `{"optimizer.lr": "log:1e-4:0.1", "model.width": [64, 256]}`, or strings as in
            `--search`. Unless given, it is the recipe's.
        trials: The total, with any already in `out`, so that a larger number extends a search.
        seeds: The number of fresh seeds on which the winner is compared with the baseline.
        folds: The number of folds that each trial is scored on. By default 3 on few rows, else 1.
        out: As for `study`, as are `metric`, `workers` and `keys`.

    Example:
        >>> heldout.tune("digits", search={"optimizer.lr": "log:1e-4:0.1"}, trials=20).final
    """
    callbacks: list[Any] = []
    recipe = _recipe(recipes, keys, callbacks)
    with importing():
        from heldout.analysis.tune.run import tune

    return tune(
        recipe,
        search,
        trials=trials,
        seeds=seeds,
        folds=folds,
        out=out,
        metric=metric,
        workers=workers,
        callbacks=callbacks,
    )


def diagnose(
    *recipes: Place, out: Place | None = None, workers: int | None = None, **keys: Any
) -> Diagnosis:
    """Say why a model is good on training data and poor on new data.

    Args:
        recipes: As for `train`, as are `keys`.
        out: A new folder, or that of a diagnosis to continue.
        workers: Runs at once. By default, one for each core or GPU.

    Example:
        >>> heldout.diagnose(module="mine.Seg", datamodule="mine.Data").causes
    """
    recipe = _recipe(recipes, keys)
    with importing():
        from heldout.analysis.diagnose.run import diagnose

    return diagnose(recipe, out, workers)


def compare(
    *runs: Place,
    wandb: str | None = None,
    out: Place | None = None,
    metric: str | None = None,
    report: bool = False,
) -> Comparison:
    """Set runs side by side: what differs, their scores, gap, cost and curves.

    Args:
        runs: Runs, or folders of runs. With `wandb`: names, ids or groups.
        wandb: `ENTITY/PROJECT`, to read the runs from W&B.
        out: The HTML file to write.
        metric: The score to show, if not the first run's own.
        report: With `wandb`, also save the comparison there as a Report.

    Example:
        >>> heldout.compare("runs").best
    """
    from heldout.analysis.compare.run import compare

    return compare(runs, wandb, out, metric, report)


def _recipe(
    recipes: tuple[Place, ...], keys: Mapping[str, Any], callbacks: list[Any] | None = None
) -> Recipe:
    """The recipe for these arguments.

    A data frame among the keys is saved as a file, and callback instances move to `callbacks`.
    """
    from heldout.recipe import load

    def stored(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {name: stored(part, str(name)) for name, part in value.items()}
        if hasattr(value, "columns"):
            from heldout.data.read.frames import save_frame
            from heldout_callbacks.ledger import project_root

            return str(save_frame(value, project_root() / "data"))  # for `final` to read again
        if callbacks is not None and "callbacks" in key and not isinstance(value, str | None):
            listed = value if isinstance(value, list | tuple) else [value]
            callbacks.extend(each for each in listed if hasattr(each, "on_fit_start"))
            return [each for each in listed if not hasattr(each, "on_fit_start")]
        if isinstance(value, list | tuple):
            return [stored(part, key) for part in value]
        if type(value).__module__ == "numpy":
            return value.tolist()
        if not isinstance(value, str | int | float | PathLike | None):
            raise UserError(
                f"{key} is a {type(value).__name__}, and a recipe holds only plain values.\n"
                "  Name a class by its path, as in {'class_path': 'mine.Net', 'init_args': {...}}."
            )
        return value

    return load(recipes, stored(keys))


def _run(path: Place, begun: bool = True) -> Run:
    from heldout.runs.store.folder import Run

    return Run.open(path, begun)


def _dotted(keys: Mapping[str, Any]) -> dict[str, Any]:
    from heldout.config.values import flatten

    return flatten(keys)
