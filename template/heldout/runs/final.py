"""`heldout final`: score the test set. Each scoring is a "look", which a ledger file records."""

import dataclasses
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from heldout import recipe as recipes
from heldout.callbacks import Evaluation
from heldout.data.datamodule import Data
from heldout.data.subsets import NoSubsets
from heldout.errors import UserError
from heldout.files import Place
from heldout.reports import terminal
from heldout.runs import next_steps, parts, tracking
from heldout.runs.fit import hardware, keys, processes, randomness
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.fit.trainer import without_own_guards
from heldout.runs.reloaded import ReloadedRun, attach
from heldout.runs.store import ancestry, checkpoints, summaries
from heldout.runs.store.folder import Run
from heldout.scoring.loop import centred, row_results, score_name
from heldout.scoring.results import RowResults
from heldout_callbacks import Guards, ledger


def final(
    path: Place,
    reason: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    quiet: bool = False,
) -> Run:
    """Score best.ckpt on the test set, enter the look in the ledger, and complete the summary."""
    run = Run.open(path)
    # A script that trained under DDP goes on in each of its processes, which then take turns.
    with processes.alone() as rank, run.locked(wait=rank is not None), no_chatter():
        summary, recipe = run.summary, run.relocated(overrides or {})
        if summary["status"] != "finished" and not reason:
            raise UserError(
                f"{run} has not finished ({summary['status']}), and the test set is scored once.\n"
                f"  Finish it with `heldout resume {shlex.quote(str(run))}`, or give a --reason."
            )
        trained = ReloadedRun(run, recipe, parts.data_of(run, recipe, unlock_test=True))
        refusal = next_steps.why_not_final(trained.module, trained.data)
        if refusal:
            raise UserError(refusal)
        summaries.write_report(run)  # a damaged or read-only run must fail before the look
        book = ledger.ledger_path(run.root)
        guards = Guards(unlock_test=True, allow=recipe.allow, reason=reason, ledger=book)
        evaluation = _test(summary, trained, guards)
        run.write_summary(summary)  # the look is spent, whatever happens next
        try:
            _add_intervals_and_trivial(summary, trained, evaluation.latest.get("test"))
        except Exception as error:  # as in `train`, a user's classes may not run on chosen rows
            if not (recipe.module or recipe.datamodule):
                raise
            summary["not_checked"]["test-intervals"] = summaries.reason_for(error)
        run.write_summary(summary)
        summaries.write_report(run)
        if summary["wandb"] and not rank:
            settings = tracking.named(recipe, run.path)
            unread = recipes.flat(recipe).keys() - run.keys.keys()
            config = keys.acting_only(tracking.config_of(recipe), recipe, unread)
            with tracking.tracked(settings, run.root, config, summary["wandb"]) as tracker:
                tracking.conclude(tracker, summary, run, recipe)
    if guards.looks > 1:
        _recount(run.path.resolve().parent, book)
    if not (quiet or rank):
        terminal.show_run(summary, run.path)
    return run


class TrainingHistory(Callback):
    """Loads the guards' state from the fit, so that they recognize test rows seen in training."""

    def __init__(self, guards: Guards, checkpoint: Path) -> None:
        self.guards, self.checkpoint = guards, checkpoint

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.guards.on_load_checkpoint(trainer, module, checkpoints.read(self.checkpoint))


def _test(summary: dict[str, Any], trained: ReloadedRun, guards: Guards) -> Evaluation:
    """Run Lightning's test loop, and put its scores and findings in the summary."""
    run, data, evaluation = trained.run, trained.data, Evaluation()
    data.unlock_hint = f"run `heldout final {shlex.quote(str(run))}`"  # type: ignore[attr-defined]
    callbacks: list[Callback] = [evaluation, guards]
    if not isinstance(data, Data) and run.last.exists():
        callbacks.append(TrainingHistory(guards, run.last))
    trainer = Trainer(
        **hardware.one_device(trained.recipe), callbacks=callbacks, inference_mode=False
    )
    randomness.seed(trained.recipe.seed)  # as before the fit, for a split that setup() draws
    without_own_guards(trained.module)
    each_loader = trainer.test(trained.module, datamodule=data, verbose=False)
    logged = {key: score for scores in each_loader for key, score in scores.items()}
    logged |= evaluation.scores  # Lightning rounds to float32
    known = {(finding["check"], finding["where"]) for finding in summary["findings"]}
    evaluated = ancestry.scored_before(run, data.prepared) if isinstance(data, Data) else []
    for finding in [*guards.findings, *evaluated]:
        if (finding.check, finding.where) not in known and finding.check != "test-looks":
            summary["findings"].append(dataclasses.asdict(finding))
    summary["not_checked"] = summary.get("not_checked", {}) | guards.not_checked
    summary |= {
        "test": summaries.of_split(logged, "test") or logged,
        "looks": guards.looks,
        "test_set": guards.test_set,
    }
    return evaluation


def _add_intervals_and_trivial(
    summary: dict[str, Any], trained: ReloadedRun, gathered: RowResults | None
) -> None:
    """Add the test scores' intervals, and the trivial model's scores, to the summary.

    `gathered` holds the per-row results of the test loop, if it had any.
    """
    recipe, data = trained.recipe, trained.data
    module = attach(trained.module, recipe, data)
    scores = {score_name(key, "test"): score for key, score in summary["test"].items()}
    computed = gathered.scores if gathered else {}
    logged = {name: score for name, score in scores.items() if computed.get(name) != score}
    logged = {name: score for name, score in logged.items() if score == score}  # not NaN
    try:
        results = row_results(module, trained.subsets, "test", whole=(gathered, logged))
    except NoSubsets:
        if gathered is None:
            raise
        results = gathered  # a stream's rows, taken as independent
    summaries.add_intervals(summary, "test", centred(results, scores))
    summary["rows"].setdefault("test", len(results))
    summaries.add_further_intervals(summary, "test", module, trained.subsets)
    if results.outputs is not None:
        parts.set_up(recipe, data)
        trivial = trained.trivial(results)
        summary["test_trivial"] = trivial.scores if trivial else {}
    elif parts.validates_start(module):
        summary["test_trivial"] = trained.results("test", checkpoint="initial").scores


def _recount(folder: Path, book: Path) -> None:
    """A new look also bears on the test scores that the runs beside this one report."""
    for path in folder.glob("*/summary.json"):
        run = Run(path.parent)
        # A run that is damaged, newer or locked is skipped, and updated by its next `final`.
        with suppress(UserError, ledger.LedgerError):
            summary = run.summary
            if not summary.get("test_set"):
                continue
            looks = ledger.count_looks(summary["test_set"], book)
            if looks > summary["looks"]:
                with run.locked():
                    run.write_summary(summary | {"looks": looks})
                    summaries.write_report(run)
