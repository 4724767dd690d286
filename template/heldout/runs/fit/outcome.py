"""Whether a finished run beats its starting weights and a trivial model that ignores the inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from heldout.reports.terminal import command
from heldout.runs.reloaded import ReloadedRun
from heldout.scoring import stats
from heldout.scoring.loop import score_name
from heldout.scoring.metrics import decide
from heldout.scoring.results import RowResults
from heldout_callbacks import Finding

CHECK = "no-better-than-trivial"
POOR = (CHECK, "below-chance", "one-class-predicted", "worse-than-start")
# So far below the trivial model's score, a model has not failed to learn but learnt the opposite.
FAR_BELOW = {"auroc": 0.1, "r2": 1.0}
MOST_RANKED = 100  # with more classes, AUROC is slow to resample and accuracy tells as much
EPOCHS_TRIED = 20  # a Bonferroni correction, since the best of many epochs may be lucky
# Luck seldom gives a gain in AUROC, accuracy or R² of this size and so many standard errors.
LARGE_GAIN, LARGE_GAIN_ERRORS = 0.2, 1.5
LEAST_CHANGE = 0.01  # of the monitored score: less than this is no progress, and no loss
ROUNDING = 1e-5  # a relative gain this small can come from scoring in other batches
FEWEST_DEGREES = 4  # of freedom, for an interval over groups to say anything
FIND_OUT = "find out whether the data or the training is at fault"


def findings(summary: dict[str, Any], trained: ReloadedRun, higher: bool) -> Iterator[Finding]:
    """Compare the run with the trivial model, and with its starting weights where those matter.

    `higher` says which way the monitored score improves.
    """
    name, results = score_name(summary["monitor"]), trained.results("val")
    name = name if name in results.names else summary["metric"]
    trivial = trained.trivial(results)
    if trivial:
        yield from _against_trivial(results, trivial)
        yield from _one_class(results)
    if trained.recipe.init_from or not trivial:
        start = trained.results("val", checkpoint="initial")
        yield from _against_start(results, start, name, higher, stands_in=not trivial)


def still_improving(summary: dict[str, Any], trained: ReloadedRun) -> Iterator[Finding]:
    """A note if the last validation was the best, and the last fifth of the run still gained."""
    history = trained.run.history
    values = [row.get(summary["monitor"], np.nan) for row in history]
    before = values[min(len(values) * 4 // 5, len(values) - 1) - 1]
    scale = max(abs(before), abs(values[0]))  # or a loss near 0 would improve for ever
    has_moved = abs(values[-1] - before) > LEAST_CHANGE * scale
    if summary["best_step"] == history[-1]["step"] and has_moved:
        last = "validation" if summary.get("by_steps") else "epoch"
        longer = f"--trainer.max_epochs={2 * summary['epochs']}"
        if trained.recipe.trainer.get("max_steps") == summary["cost"]["steps"]:
            longer = f"--trainer.max_steps={2 * summary['cost']['steps']}"
        message = (
            f"{summary['monitor']} was best at the last {last}, and went from {before:.4g} to "
            f"{values[-1]:.4g} near the end."
        )
        fix = f"try longer: {_again('train', trained, longer)}"
        yield Finding("still-improving", "training", "note", "", message, fix)


def next_step(trained: ReloadedRun) -> str:
    """Return the command to suggest in place of `final` for a run that `is_unsettled`."""
    return _again("diagnose", trained)


def is_unsettled(summary: dict[str, Any]) -> bool:
    """Whether the run is poor or may leak, so that the test set should not be spent on it."""
    return any(
        each["check"] in POOR or (each["kind"] == "leakage" and each["severity"] != "note")
        for each in summary["findings"]
    )


def _against_trivial(results: RowResults, trivial: RowResults) -> Iterator[Finding]:
    task = results.module.task
    usable = [n for n in FAR_BELOW if n in results.metrics and task.outputs <= MOST_RANKED]
    name = next(iter(usable), task.metric if task.metric in results.metrics else "loss")
    loss = _gain(results, trivial, "loss", higher=False)
    gain = loss if name == "loss" else _gain(results, trivial, name, higher=True)
    is_large = name != "loss" and gain.value > max(LARGE_GAIN, LARGE_GAIN_ERRORS * gain.error)
    ours, theirs = results.value(name), trivial.value(name)
    both = f"validation {name} is {ours:z.3f}, against {theirs:z.3f} for ignoring the inputs"
    if _is_negative(gain) and -gain.value > FAR_BELOW.get(name, np.inf):
        fix = "check that the inputs and the target mean the same in training and in validation"
        yield _warning("below-chance", f"the model is far below chance: {both}.", fix)
    elif not (gain.positive(EPOCHS_TRIED) or loss.positive(EPOCHS_TRIED) or is_large):
        yield _warning(CHECK, f"{both}. On {len(results):,} rows, that shows no skill.", FIND_OUT)
    elif name == "r2" and ours <= 0:
        message = f"validation r2 is {ours:z.3f}: the mean of those rows would do as well."
        yield _warning(CHECK, message, "find out how they differ from the training rows")
    elif _is_negative(loss):
        message = (
            f"validation loss is {results.value('loss'):.3f}, against {trivial.value('loss'):.3f} "
            "for ignoring the inputs, so the model's probabilities cannot be trusted."
        )
        yield _warning(CHECK, message, FIND_OUT)


def _one_class(results: RowResults) -> Iterator[Finding]:
    task = results.module.task
    if not task.labels or results.predictions is None or results.targets is None:
        return
    decided = decide(results.predictions, results.targets, task.threshold)
    if (decided == decided[0]).all() and (results.targets != results.targets[0]).any():
        what = repr(task.labels[decided[0]]) if decided.ndim == 1 else "the same labels"
        message = f"the model predicts {what} for every validation row."
        yield _warning("one-class-predicted", message, "find out why it tells no rows apart")


def _against_start(
    results: RowResults, start: RowResults, name: str, higher: bool, stands_in: bool
) -> Iterator[Finding]:
    """Warn if training made the score `name` worse than at the `start`.

    Where no trivial model is known, the untrained one `stands_in` for it, and no gain is a warning
    too.
    """
    gain, before = _gain(results, start, name, higher), start.value(name)
    both = f"validation {name} is {results.value(name):.4g}, and was {before:.4g} before training"
    if gain.value < -LEAST_CHANGE * abs(before) and (gain.dof < 1 or (-gain.value > gain.error)):
        fix = "lower the learning rate, or keep the weights that the run started from"
        yield _warning("worse-than-start", f"training made the model worse: {both}.", fix)
    elif stands_in and not (gain.positive() and gain.value > ROUNDING * abs(before)):
        yield _warning(CHECK, f"{both}. On {len(results):,} rows, that shows no gain.", FIND_OUT)


def _gain(ours: RowResults, theirs: RowResults, name: str, higher: bool) -> stats.Estimate:
    def gain(weights: np.ndarray) -> np.ndarray:
        return (ours.score(name, weights) - theirs.score(name, weights)) * (1 if higher else -1)

    estimate = stats.estimate(gain, ours.groups, ours.in_time)
    # Too few groups give no interval. The rows themselves can still show a lack of skill.
    if estimate.dof < FEWEST_DEGREES:
        return stats.estimate(gain, np.arange(len(ours)))
    return estimate


def _is_negative(gain: stats.Estimate) -> bool:
    return -gain.value > gain.half_width(2)


def _warning(check: str, message: str, fix: str) -> Finding:
    return Finding(check, "training", "warning", "", message, fix)


def _again(verb: str, trained: ReloadedRun, *flags: str) -> str:
    return command(verb, trained.run.path / "recipe.yaml", flags)
