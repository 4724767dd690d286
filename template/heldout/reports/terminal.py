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


def say(text: object) -> None:
    print(text, flush=True)


def table(rows: list[list[str]]) -> str:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def command(verb: str, path: Path, flags: Sequence[str] = ()) -> str:
    """On a run or a recipe, as the user would type it: through make, if that is how they came."""
    place, words = shlex.quote(str(path)), shlex.join(flags)
    if "MAKELEVEL" not in os.environ:
        return f"heldout {verb} {place} {words}".rstrip()
    if path.suffix != ".yaml":
        return f"make {verb} RUN={place}"
    values = {"RECIPE": place, "ARGS": words}
    given = (f"{k}={shlex.quote(v.replace('$', '$$'))}" for k, v in values.items() if v)
    return f"make {verb} {' '.join(given)}"


def score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """A header, then a row for each split that has scores, and one for its intervals."""
    titles = {key: key for key in ("train", "val", "gap", "trivial", "test")}
    splits = {
        k: v for k, v in (titles | {"test_trivial": "trivial on test"}).items() if summary.get(k)
    }
    names = list(dict.fromkeys(name for split in splits for name in summary[split]))
    rows = []
    for split, title in splits.items():
        rows.append([title, *(number(summary[split].get(n), split == "gap") for n in names)])
        if bounds := summary.get("intervals", {}).get(split):
            rows.append(["  95% interval", *(span(bounds.get(name)) for name in names)])
    return [["", *names], *rows] if rows else []


def classes_line(counts: dict[str, int], split: str = "New") -> str:
    """Of many classes, only the rarest and the commonest."""
    if not counts:
        return ""
    ranked = sorted(counts.items(), key=lambda item: item[1])
    each = [f"{count:,} {label!r}" for label, count in ranked]
    listed = ", ".join(each) if len(each) <= 5 else f"from {each[0]} to {each[-1]}"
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
    return [line for line in (*lines, looks_line(summary)) if line]


def looks_line(summary: dict[str, Any]) -> str:
    if "test" not in summary:
        return ""
    if (looks := summary["looks"]) <= 1:
        return "This test set has had 1 look."
    return f"This test set has had {looks} looks: it has helped to choose, so it flatters."


def show_start(summary: dict[str, Any], hardware: str) -> None:
    names = {"test": "test (locked)"}
    rows = ", ".join(f"{n:,} {names.get(split, split)}" for split, n in summary["rows"].items())
    say(f"{summary['name']}: " + "; ".join(filter(None, (summary["task"], rows, hardware))))


def show_run(summary: dict[str, Any], run: Path) -> None:
    from heldout_callbacks import Finding

    if summary["val"]:
        epochs = f"epoch {summary['best_epoch']} ({summary['epochs']} trained)"
        say(f"Best {summary['monitor']} at {epochs}:")
    else:
        say(f"Trained for {summary['epochs']} epochs, with no validation.")
    findings = [str(Finding(**finding)) for finding in summary["findings"]]
    if skipped := ", ".join(summary.get("not_checked") or ()):
        start = "Not checked" if findings else "No findings, but not checked"
        findings.append(f"{start}: {skipped} (the report says why)")
    lines = [table(score_rows(summary)), *remarks(summary), *(findings or ["No findings."])]
    say("\n".join(filter(None, lines)))
    say(f"Run:  {run}  (see report.html)")
    if url := summary["wandb"].get("url"):
        say(f"W&B:  {url}")
    if "test" in summary:
        say(f"Next: heldout predict {shlex.quote(str(run))} INPUT --out predictions.csv")
    else:
        final = f"{command('final', run)}  (once, when you have chosen)"
        say(f"Next: {summary.get('next') or final}")


@contextmanager
def progress(trainer: Any, stopper: Any) -> Iterator[None]:
    """Drawn by a thread that looks at the trainer, so that the steps pay nothing for it."""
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
        while not over.wait(0.2 if console.is_terminal else LOG_SECONDS):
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
