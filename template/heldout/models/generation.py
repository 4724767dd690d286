"""A language model's answers to prompts: the likeliest token at each step."""

from typing import Any

import numpy as np
import torch

from heldout.models import hub
from heldout.steps import full_precision

BATCH_TOKENS = 8192  # of prompts and answers together, which bounds the cache of keys and values


def answer_columns(net: Any, encoder: Any, rows: Any, index: Any = None) -> dict[str, list[Any]]:
    """For each row, its answer as `prediction`, and whether the model itself `finished` it.

    Args:
        net: A `CausalLM` in eval mode.
        encoder: The run's `ChatEncoder`.
        rows: The rows with the prompts.
        index: The indices of the rows to answer. By default, all are answered.
    """
    index = np.arange(len(rows.table)) if index is None else index
    prompts = [prompt[-encoder.prompt_limit :] for prompt in encoder.prompts(rows, index)]
    waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    texts, finished = [""] * len(prompts), [False] * len(prompts)
    while waiting:
        size = max(1, BATCH_TOKENS // (len(prompts[waiting[0]]) + encoder.answer_limit))
        batch, waiting = waiting[:size], waiting[size:]
        answers = _continue(net.model, [prompts[row] for row in batch], encoder)
        for row, ids in zip(batch, answers, strict=True):
            ends = [place for place, token in enumerate(ids) if token in encoder.end_ids]
            finished[row] = bool(ends)
            texts[row] = encoder.tokenizer.decode(ids[: ends[0]] if ends else ids).strip()
    return {"prediction": texts, "finished": finished}


@torch.no_grad()
def _continue(model: Any, prompts: list[list[int]], encoder: Any) -> list[list[int]]:
    """The tokens generated after each prompt. The longest prompt must come first."""
    width, padding = len(prompts[0]), encoder.end_ids[0]
    ids = [[padding] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    with hub.quietly(), full_precision(model.device):
        continued = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=encoder.answer_limit,
            eos_token_id=encoder.end_ids,
            pad_token_id=padding,
            use_cache=True,
            do_sample=False,  # these three overrule the defaults that come with a model
            num_beams=1,
            repetition_penalty=1.0,
        )
    return continued[:, width:].tolist()
