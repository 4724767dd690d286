"""What a search adds to its study's text and page, from what `Tuned.to_json` gives."""

import shlex
from functools import partial
from typing import Any

from markupsafe import Markup
from matplotlib.axes import Axes

from heldout.reports.labels import as_typed, brief, last_parts
from heldout.reports.numbers import number
from heldout.reports.overlay import by_setting
from heldout.reports.plots import COLOURS, name_rows, plot

TunedJson = dict[str, Any]


def trial_line(trial: dict[str, Any]) -> str:
    values = zip(last_parts(list(trial["change"])), trial["change"].values(), strict=True)
    ending = f"failed: {trial['error'].splitlines()[0]}" if trial["error"] else trial["state"]
    shown = " ".join(f"{key}={brief(value)}" for key, value in values)
    return f"trial-{trial['number']} {number(trial['score'])} {shown} ({ending})"


def luck(tuned: TunedJson) -> str:
    """What the search promised, beside what the study found."""
    search, states = tuned["search"], [trial["state"] for trial in tuned["trials"]]
    ended = [f"{states.count(state)} {state}" for state in ("pruned", "failed") if state in states]
    text = f"The best of {len(states)} trials"
    if ended:
        text += f" ({', '.join(ended)})"
    text += f" scored {number(search['best_score'])} on rows set aside from training"
    if search["baseline_score"] is not None:
        gain = number(search["best_score"] - search["baseline_score"], signed=True)
        text += f" ({gain} against the baseline)"
    text += ".\nThose rows chose it, so that is partly luck."
    winner = tuned["arms"][1]
    if winner["difference"] is not None:
        found = f"{number(winner['mean'])} ({number(winner['difference'], signed=True)})"
        text += f" On the validation rows, with fresh seeds, it scores {found}."
    return text


def flags(tuned: TunedJson) -> str:
    return shlex.join(f"--{k}={as_typed(value)}" for k, value in tuned["arms"][1]["change"].items())


def rows(tuned: TunedJson) -> list[list[str]]:
    """A header, then the complete trials with the best first, then the others."""
    keys, sign = list(tuned["search"]["space"]), -1 if tuned["higher_is_better"] else 1
    table = [["trial", tuned["metric"], "state", *last_parts(keys)]]
    order = ("complete", "pruned", "failed").index
    for t in sorted(tuned["trials"], key=lambda t: (order(t["state"]), sign * (t["score"] or 0))):
        values = (brief(t["change"][key]) for key in keys)
        table.append([str(t["number"]), number(t["score"]), t["state"], *values])
    return table


def plots(tuned: TunedJson) -> list[Markup]:
    search, trials = tuned["search"], tuned["trials"]
    drawn = []
    importance = search["importance"]
    if importance:
        drawn.append(plot(partial(_importance, importance), fit=True))
    for key in importance or search["space"]:
        points = {
            state: [(t["change"][key], t["score"]) for t in trials if t["state"] == state]
            for state in ("complete", "pruned")
        }
        points["winner"] = [(trials[search["best"]]["change"][key], search["best_score"])]
        drawn.append(by_setting(key, tuned["metric"], points, tuned["higher_is_better"]))
    return drawn


def _importance(importance: dict[str, float], axes: Axes) -> None:
    axes.barh(range(len(importance)), list(importance.values()), 0.6, color=COLOURS[0])
    name_rows(axes, list(importance))
    axes.set(title="Which keys mattered", xlabel="importance (the sum is 1)")
