"""The one look at the test set."""

import dataclasses
import shlex
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from heldout.callbacks import Evaluation
from heldout.data.datamodule import Data
from heldout.data.subsets import subsets_of
from heldout.errors import UserError
from heldout.files import Place
from heldout.reports import terminal
from heldout.runs import parts, tracking
from heldout.runs.fit import hardware, processes, randomness
from heldout.runs.fit.quiet import no_chatter
from heldout.runs.store import summaries
from heldout.runs.store.folder import Run
from heldout.scoring.loop import score_name, trivial_results
from heldout.scoring.results import RowResults
from heldout_callbacks import Guards, ledger


def final(
    path: Place,
    reason: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    quiet: bool = False,
) -> Run:
    run = Run.open(path)
    # A script that trained under DDP goes on in each of its processes, which then take turns.
    with processes.alone() as rank, run.locked(wait=rank is not None), no_chatter():
        summary, recipe = run.summary, run.relocated(overrides or {})
        if summary["status"] != "finished" and not reason:
            raise UserError(
                f"{run} has not finished ({summary['status']}), and the test set is scored once.\n"
                f"  Finish it with `heldout resume {shlex.quote(str(run))}`, or give a --reason."
            )
        module, data = parts.load(run), parts.data_of(run, recipe, unlock_test=True)
        _require_test(module, data)
        summaries.write_report(run)  # a damaged or read-only run must fail before the look
        batches = _log_batches(module)
        data.unlock_hint = f"run `heldout final {shlex.quote(str(run))}`"  # type: ignore[attr-defined]
        book = ledger.ledger_path(run.root)
        guards = Guards(unlock_test=True, allow=recipe.allow, reason=reason, ledger=book)
        trainer = Trainer(**hardware.one_device(recipe), callbacks=[Evaluation(), guards])
        randomness.seed(recipe.seed)  # as before the fit, for a split that setup() draws
        results = trainer.test(module, datamodule=data, verbose=False)
        logged = {key: value for result in results for key, value in result.items()}
        logged |= Evaluation.of(trainer).scores  # Lightning rounds to float32
        known = {(finding["check"], finding["where"]) for finding in summary["findings"]}
        summary["findings"] += [
            dataclasses.asdict(finding)
            for finding in guards.findings
            if (finding.check, finding.where) not in known and finding.check != "test-looks"
        ]
        summary |= {
            "test": summaries.of_split(logged, "test") or logged,
            "looks": guards.looks,
            "test_set": guards.test_set,
        }
        run.write_summary(summary)  # the look is spent, whatever happens next
        if rows := _results(trainer, data, batches, summary["test"]):
            summaries.add_intervals(summary, "test", rows)
            if rows.outputs is not None:
                trivial = trivial_results(rows, subsets_of(parts.set_up(recipe, data)))
                summary["test_trivial"] = trivial.scores if trivial else {}
        run.write_summary(summary)
        summaries.write_report(run)
        if summary["wandb"] and not rank:
            settings, config = tracking.named(recipe, run.path), tracking.config_of(recipe)
            with tracking.tracked(settings, run.root, config, summary["wandb"]) as tracker:
                tracking.summarize(tracker, summary)
    if guards.looks > 1:
        _recount(run.path.resolve().parent, book)
    if not (quiet or rank):
        terminal.show_run(summary, run.path)
    return run


def _log_batches(module: LightningModule) -> dict[str, list[float]]:
    """Also keep what the module logs for each batch, which shows how its scores vary."""
    kept, log = defaultdict(list), module.log

    def both(name: str, value: Any, *args: Any, **options: Any) -> None:
        log(name, value, *args, **options)
        # A torchmetrics object knows its last batch's value only if it was called on it.
        value = getattr(value, "_forward_cache", value)
        if value is not None:
            kept[name].append(float(value))

    module.log = both  # type: ignore[method-assign]
    return kept


def _results(
    trainer: Trainer,
    data: Any,
    batches: dict[str, list[float]],
    scores: dict[str, float],
) -> RowResults | None:
    """Of the test rows. For a module that only logs, its batches stand in for them."""
    built_in = isinstance(data, Data)
    if results := Evaluation.of(trainer).latest.get("test"):
        own = getattr(getattr(trainer.test_dataloaders, "dataset", None), "groups", results.groups)
        results.groups = np.asarray(data.groups("test") if built_in else own)[: len(results)]
        results.in_time = built_in and data.in_time("test")
        results.module.eval()
        return results
    logged, count = {}, sum(trainer.num_test_batches)
    for key, entries in batches.items():
        if (name := score_name(key, "test")) in scores and len(entries) == count > 1:
            logged[name] = np.array(entries) - np.mean(entries) + scores[name]
    # Batches follow the data's order, in which neighbours are often of one group or time.
    return RowResults(np.arange(count), True, logged) if logged else None


def _require_test(module: LightningModule, data: LightningDataModule) -> None:
    if isinstance(data, Data) and not len(data.prepared.index("test")):
        raise UserError("this run's split has no test rows.\n  Train again with some held out.")
    if type(module).test_step is LightningModule.test_step:
        raise UserError(
            f"{type(module).__name__} has no test_step.\n  Add one that logs test/loss."
        )
    if type(data).test_dataloader is LightningDataModule.test_dataloader:
        raise UserError(f"{type(data).__name__} has no test_dataloader.\n  Add one.")


def _recount(folder: Path, book: Path) -> None:
    """A new look also bears on the test scores that the runs beside this one report."""
    for path in folder.glob("*/summary.json"):
        run = Run(path.parent)
        # One that is damaged, newer or in use counts again when `final` is run on it.
        with suppress(UserError, ledger.LedgerError):
            summary = run.summary
            if not summary.get("test_set"):
                continue
            if (looks := ledger.count_looks(summary["test_set"], book)) > summary["looks"]:
                with run.locked():
                    run.write_summary(summary | {"looks": looks})
                    summaries.write_report(run)
