"""A few validation prompts, answered before and after fine-tuning, for a run's report."""

from typing import Any

import numpy as np

from heldout.data.encode.conversations import readable
from heldout.data.prepare import Prepared
from heldout.models.generation import answer_columns
from heldout.runs.reloaded import ReloadedRun

PROMPTS = 6  # enough to see a change of style. Generating costs far more than scoring does.


def sample_answers(trained: ReloadedRun, prepared: Prepared) -> list[dict[str, Any]]:
    """Return a dict for each prompt, with `prompt`, `reference`, `before` and `after`.

    `before_ended` and `after_ended` say whether that answer stopped before the token limit.
    """
    encoder: Any = prepared.encoder
    rows, val = prepared.rows, prepared.index("val")
    first_of_each = val[np.unique(prepared.group_ids("val"), return_index=True)[1]]
    index = np.random.default_rng(0).permutation(first_of_each)[:PROMPTS]
    columns = {
        "prompt": readable(rows.table[rows.features[0]].take(index)).to_pylist(),
        "reference": encoder.responses(rows).take(index).to_pylist(),
    }
    for name, weights in (("before", "initial"), ("after", "best")):
        # Loaded for this call alone, so that only one of the two is in memory at a time.
        answers = answer_columns(trained.load(weights).net, encoder, rows, index)  # type: ignore[arg-type]
        columns[name], columns[f"{name}_ended"] = answers["prediction"], answers["finished"]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
