"""Check that best.ckpt, loaded from disk, gives the score that chose it."""

import math
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from heldout.callbacks import Evaluation
from heldout.data.contents import digest
from heldout.runs.fit import hardware, randomness
from heldout.runs.fit.trainer import without_own_guards
from heldout.runs.reloaded import VALIDATION_LIMITS, ReloadedRun, attach
from heldout.runs.store import summaries
from heldout.scoring.intervals import intervals
from heldout.scoring.loop import centred, score_name
from heldout.scoring.results import RowResults
from heldout_callbacks import Finding

CHECK = "best-not-reproduced"
# Other batch sizes sum float32 numbers in another order, and bfloat16 has only 8 significant bits.
FLOAT32_TOLERANCE, HALF_TOLERANCE, NEAR_ZERO = 1e-4, 2**-7, 1e-6


def prove(
    summary: dict[str, Any], trained: ReloadedRun, results: RowResults | None, precision: str
) -> tuple[list[Finding], RowResults | None]:
    """Compare the summary's validation scores with the reloaded weights', and correct them.

    `results` are the reloaded weights' per-row validation results, or None if there are none. They
    come from other batches than the fit's. So if they disagree with the summary, Lightning
    validates once more as the fit did, and that result decides.

    Returns any finding, and the results, whose scores are then those of the summary.
    """
    recorded, name = summary["val"], score_name(summary["monitor"])
    tolerance = HALF_TOLERANCE if "16" in precision else FLOAT32_TOLERANCE

    def differing(scores: dict[str, float]) -> list[str]:
        compared = [each for each in (name, "loss") if each in recorded and each in scores]
        return [each for each in compared if not _agree(recorded[each], scores[each], tolerance)]

    scores = results.scores if results else {}
    is_random = False
    if name not in scores or differing(scores):
        scores, rows, is_random = _validate(trained)
        results = results or rows
    if name not in scores:
        summary["not_checked"][CHECK] = f"the module itself does not log {summary['monitor']}"
    else:
        summary["reloaded"] = {name: scores[name]}
    wrong = differing(scores)
    if wrong:
        summary["val"] = {each: scores[each] for each in recorded if each in scores}
        summary["train"], summary["gap"] = {}, {}
    if results is not None:
        trained.keep("val", centred(results, summary["val"]))
    if not wrong:
        return [], results
    name = wrong[0]
    bounds = intervals(results) if results else {}
    low, high = bounds.get(name, (-math.inf, math.inf))
    cause = None
    if low <= recorded[name] <= high:
        if is_random:
            cause = "Validation draws random numbers"
        elif "16" in precision:
            cause = f"The fit ran in {precision}, and saved weights are scored in float32"
    return [_finding(name, recorded[name], scores[name], cause)], results


def not_loadable(reason: str) -> Finding:
    message = f"best.ckpt cannot be loaded, so its scores are unproved and `final` fails: {reason}"
    fix = "let the module's constructor, with the recipe's arguments, build all that is saved"
    return Finding(CHECK, "selection", "warning", "best.ckpt", message, fix)


def _finding(name: str, recorded: float, reloaded: float, cause: str | None) -> Finding:
    message = (
        f"validation {name} was {recorded:.6g} when these weights were chosen, and is "
        f"{reloaded:.6g} when they are loaded from disk. The table gives the second."
    )
    if cause:
        message += f" {cause}, which can account for that."
        return Finding(CHECK, "selection", "note", "best.ckpt", message, "")
    fix = (
        "look for weights or state that validation uses and the checkpoint lacks, such as an "
        "average that is swapped in, or an attribute that is not a buffer"
    )
    return Finding(CHECK, "selection", "warning", "best.ckpt", message, fix)


def _agree(first: float, second: float, tolerance: float) -> bool:
    if math.isnan(first) and math.isnan(second):
        return True
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=NEAR_ZERO)


def _validate(trained: ReloadedRun) -> tuple[dict[str, float], RowResults | None, bool]:
    """Lightning's validation: its scores, any per-row results, and whether it drew at random."""
    recipe, module = trained.recipe, trained.module
    limits = {key: recipe.trainer[key] for key in VALIDATION_LIMITS if key in recipe.trainer}
    evaluation, draws = Evaluation(), RandomDraws()
    trainer = Trainer(
        **hardware.one_device(recipe), **limits, callbacks=[evaluation, draws], inference_mode=False
    )
    without_own_guards(module)
    with randomness.kept():
        randomness.seed(recipe.seed, devices=False)  # as before the fit, for a split in setup()
        each_loader = trainer.validate(module, datamodule=trained.data, verbose=False)
    attach(module, recipe, trained.data)
    logged = {key: score for scores in each_loader for key, score in scores.items()}
    logged |= evaluation.scores  # Lightning rounds to float32
    scores = {score_name(key): score for key, score in logged.items()}
    return scores | summaries.of_split(logged, "val"), evaluation.latest.get("val"), draws.were_made


class RandomDraws(Callback):
    """Sets `were_made` if validation draws from the global random generators."""

    def __init__(self) -> None:
        self.were_made = False
        self._first: str | None = None

    def on_validation_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._first = self._first or _generators(module.device)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.were_made = self._first != _generators(module.device)


def _generators(device: torch.device) -> str:
    return digest(randomness.state(device))
