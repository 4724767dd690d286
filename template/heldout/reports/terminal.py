"""What a run prints: one line, a progress bar, and a few lines of results."""

import os
import shlex
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heldout.reports.numbers import number, span

LOG_SECONDS = 30  # between progress lines, when the output is a file
REDRAW_SECONDS = 0.2
MOST_CLASSES = 5  # that are listed one by one
# Findings that may make a user stop a long fine-tuning at once.
BEFORE_TRAINING = ("example-row", "truncated-responses")
ROW_TITLES = {
    **{key: key for key in ("train", "val", "gap", "trivial", "start", "test")},
    "test_trivial": "trivial on test",
}


def say(text: object) -> None:
    print(text, flush=True)


def table(rows: list[list[str]]) -> str:
    """The rows as text, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def command(verb: str, path: Path, flags: Sequence[str] = ()) -> str:
    """The command for a run or a recipe as the user would type it: with make, if they used that."""
    place, words = shlex.quote(str(path)), shlex.join(flags)
    if "MAKELEVEL" not in os.environ:
        return f"heldout {verb} {place} {words}".rstrip()
    if path.suffix != ".yaml":
        reason = f" REASON={shlex.quote(flags[1])}" if "--reason" in flags else ""
        return f"make {verb} RUN={place}{reason}"
    values = {"RECIPE": place, "ARGS": words}
    given = (f"{k}={shlex.quote(v.replace('$', '$$'))}" for k, v in values.items() if v)
    return f"make {verb} {' '.join(given)}"


def score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """A header, then a row for each split that has scores, and one for its intervals."""
    splits = {key: title for key, title in ROW_TITLES.items() if summary.get(key)}
    if summary.get("start") == summary.get("trivial"):
        splits.pop("start", None)
    names = list(dict.fromkeys(name for split in splits for name in summary[split]))
    rows = []
    for split, title in splits.items():
        rows.append([title, *(number(summary[split].get(n), split == "gap") for n in names)])
        bounds = summary.get("intervals", {}).get(split)
        if bounds:
            rows.append(["  95% interval", *(span(bounds.get(name)) for name in names)])
    return [["", *names], *rows] if rows else []


def length(summary: dict[str, Any]) -> str:
    """How long the run trained, in the unit that its recipe used."""
    if summary.get("by_steps"):
        return f"{summary['cost']['steps']:,} steps"
    return f"{summary['epochs']} epochs"


def best_point(summary: dict[str, Any]) -> str:
    """When the best validation was. Epochs count from 0, and step 0 is the starting weights."""
    if summary.get("by_steps") or summary.get("best_step") == 0:
        return f"step {summary['best_step']:,}"
    return f"epoch {summary['best_epoch']}"


def parameters(summary: dict[str, Any]) -> str:
    cost = summary["cost"]
    every, trainable = cost["parameters"], cost.get("trainable_parameters", cost["parameters"])
    if trainable == every:
        return f"{every:,} parameters"
    return f"{trainable:,} of {every:,} parameters trainable"


def classes_line(counts: dict[str, int], split: str = "New") -> str:
    """A line with the rows in each class. Of many classes, it names the rarest and commonest."""
    if not counts:
        return ""
    ranked = sorted(counts.items(), key=lambda item: item[1])
    each = [f"{count:,} {label!r}" for label, count in ranked]
    listed = ", ".join(each) if len(each) <= MOST_CLASSES else f"from {each[0]} to {each[-1]}"
    return f"{split} rows by class: {listed}."


def remarks(summary: dict[str, Any]) -> list[str]:
    """What a reader needs beside the scores."""
    names = {"val": "Validation", "test": "Test"}
    lines = [classes_line(counts, names[s]) for s, counts in summary.get("classes", {}).items()]
    if summary.get("threshold"):
        value, aim = summary["threshold"]["value"], summary["threshold"]["aim"]
        how = "fixed"
        if isinstance(aim, str):
            how = "chosen on validation for " + ("the F1 of both classes" if aim == "auto" else aim)
        lines.append(f"Threshold {number(value)} ({how}).")
    if summary.get("start") and summary["start"] == summary["trivial"]:
        lines.append("`trivial` is the pretrained model, before any training.")
    elif summary.get("start"):
        lines.append("`start` is the weights before the first update, on the validation rows.")
    if summary.get("best_step") == 0:
        lines.append("Training did not improve on the starting weights, so best.ckpt holds those.")
    answers = summary.get("answers")
    if answers:
        before, after = (sum(each[f"{at}_ended"] for each in answers) for at in ("before", "after"))
        lines.append(
            "The loss is in nats per scored token. "
            f"Of {len(answers)} sample answers, {after} end by themselves ({before} did before)."
        )
    return [line for line in (*lines, looks_line(summary)) if line]


def looks_line(summary: dict[str, Any]) -> str:
    """A line on how often the test set has been scored. Each time is a "look"."""
    if "test" not in summary:
        return ""
    looks = summary["looks"]
    if looks <= 1:
        return "This test set has had 1 look."
    return f"This test set has had {looks} looks: it has helped to choose, so it flatters."


def show_start(summary: dict[str, Any], hardware: str, columns: Sequence[str] = ()) -> None:
    """What is about to be trained and, in the lines of `columns`, how the data was read."""
    names = {"test": "test (locked)"}
    rows = ", ".join(f"{n:,} {names.get(split, split)}" for split, n in summary["rows"].items())
    parts = (summary["task"], rows, parameters(summary), hardware)
    say(f"{summary['name']}: " + "; ".join(filter(None, parts)))
    for line in columns:
        say(line)
    for finding in summary["findings"]:
        if finding["check"] in BEFORE_TRAINING:
            say(_text(finding))


def show_run(summary: dict[str, Any], run: Path) -> None:
    if summary["val"]:
        say(f"Best {summary['monitor']} at {best_point(summary)} ({length(summary)} trained):")
    else:
        say(f"Trained for {length(summary)}, with no validation.")
    lines = [table(score_rows(summary)), *remarks(summary), *_findings(summary)]
    say("\n".join(filter(None, lines)))
    say(f"Run:  {run}  (see report.html)")
    if summary["wandb"].get("url"):
        say(f"W&B:  {summary['wandb']['url']}")
    say(f"Next: {next_step(summary, run)}")


def next_step(summary: dict[str, Any], run: Path) -> str:
    """What to do with the run. It never names a command that the summary says would refuse."""
    refused = summary.get("refused", {})
    if "test" not in summary:
        if summary.get("next"):
            return summary["next"]
        if "final" not in refused and summary.get("test_is_spent"):
            again = command("final", run, ["--reason", "WHY"])
            return f"{again}  (this test set has had its look, so another needs a reason)"
        if "final" not in refused:
            return f"{command('final', run)}  (once, when you have chosen)"
    if "predict" not in refused:
        return f"heldout predict {shlex.quote(str(run))} INPUT --out predictions.csv"
    if "load" in refused:
        return "settle the warning above, and train again"
    return f"in Python, heldout.load({str(run)!r}) gives the trained module"


def _text(finding: dict[str, Any]) -> str:
    from heldout_callbacks import Finding  # which loads torch

    return str(Finding(**finding))


def _findings(summary: dict[str, Any]) -> list[str]:
    lines = [_text(each) for each in summary["findings"] if each["check"] != "example-row"]
    is_clean = all(finding["severity"] == "note" for finding in summary["findings"])
    verdict = "No errors or warnings" if lines else "No findings"
    skipped = ", ".join(summary.get("not_checked") or ())
    if skipped:
        start = f"{verdict}, but not checked" if is_clean else "Not checked"
        lines.append(f"{start}: {skipped} (the report says why)")
    elif is_clean:
        lines.append(f"{verdict}.")
    return lines


@contextmanager
def progress(trainer: Any, stopper: Any) -> Iterator[None]:
    """Show progress from a thread that polls the trainer, so that training steps are not slowed."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    console, over = Console(file=sys.stderr), threading.Event()
    columns = (
        BarColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
    )
    bar = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=None)

    def watch() -> None:
        while not over.wait(REDRAW_SECONDS if console.is_terminal else LOG_SECONDS):
            text = f"epoch {trainer.current_epoch}, step {trainer.global_step:,}"
            if stopper.best_score is not None:
                text += f", best {stopper.monitor} {number(stopper.best_score)}"
            if not console.is_terminal:
                print(text, file=sys.stderr, flush=True)
            elif trainer.global_step:
                total = trainer.estimated_stepping_batches
                total = total if 0 < total < float("inf") else None
                bar.update(
                    task, completed=trainer.global_step, total=total, description=text, refresh=True
                )

    thread = threading.Thread(target=watch, daemon=True)
    with bar:
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
