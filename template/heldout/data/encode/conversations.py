"""The layouts of fine-tuning data, each made into two columns of text: a prompt and a response.

The response is the last one of a row. A prompt that is one user message is stored as it is. A
longer conversation is stored as JSON behind a control character, so that it is still one string.
"""

import json
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.config.data import DataSettings
from heldout.data.read.names import match, plain
from heldout.data.read.rows import Rows
from heldout.data.read.sources import place_of
from heldout.errors import UserError, unknown
from heldout_callbacks.findings import Finding, listed

Message = dict[str, str]  # `role` and `content`

PROMPT, RESPONSE = "prompt", "completion"
ROLES = ("system", "user", "assistant", "tool")
CONVERSATION = "\x1e"  # marks a prompt that is stored as JSON
# An opening in more than this share of rows is a greeting: too common to keep in a single split.
GREETING_SHARE = 0.1


class _Malformed(Exception):
    """What is wrong with one row."""


def arranged(rows: Rows, settings: DataSettings, new: bool) -> Rows:
    """The rows with a prompt column and a response column of text, whatever their layout.

    The columns are named by `data.input` and `data.target`, or else `prompt` and `completion`.
    A malformed row raises UserError. `new` rows may lack a response.
    """
    if isinstance(settings.target, list):
        raise UserError("data.target names several columns.\n  Name the one with the responses.")
    table = rows.table
    sources, target = _layout(table.column_names, settings, new)
    columns = [table[name] for name in sources]
    given = [*columns, table[target]] if target else columns
    if target == sources[0] or any(pa.types.is_nested(column.type) for column in given):
        prompts, responses = _from_messages(rows, sources[0], target, new)
    else:
        prompts = _from_text(columns)
        responses = as_text(table[target]) if target else pa.nulls(len(table), pa.large_string())

    findings = []
    if not new:
        _require(rows, _is_blank(prompts), f"has no {sources[0]!r}")
        _require(rows, pc.is_null(responses), f"has no {target!r}")
        findings = _blank_responses(rows, _is_blank(responses), target)
    responses = pc.if_else(_is_blank(responses), None, responses)

    names = [settings.input or PROMPT, settings.target or RESPONSE]
    replaced = {*sources, target, *match(names, table.column_names).values()}
    table = table.select([name for name in table.column_names if name not in replaced])
    table = table.append_column(names[0], prompts).append_column(names[1], responses)
    findings = rows.findings + findings
    return replace(rows, table=table, features=table.column_names, findings=findings)


def messages_of(prompt: str) -> list[Message]:
    """The messages that a stored prompt stands for."""
    if prompt.startswith(CONVERSATION):
        return json.loads(prompt.removeprefix(CONVERSATION))
    return [{"role": "user", "content": prompt}]


def readable(prompts: pa.ChunkedArray, roles: tuple[str, ...] = ROLES) -> pa.ChunkedArray:
    """Stored prompts as plain text: what these roles said, a message to a line."""
    if not pc.any(pc.starts_with(prompts, CONVERSATION)).as_py():
        return prompts
    texts = [
        "\n".join(message["content"] for message in messages_of(prompt) if message["role"] in roles)
        for prompt in prompts.fill_null("").to_pylist()
    ]
    return pa.chunked_array([texts], pa.large_string())


def openings(prompts: pa.ChunkedArray) -> pa.Array:
    """What each row says before its first response, with case and spacing folded.

    Conversations that begin with a common greeting are told apart by their next turn.
    """
    later = [_turns(prompt) for prompt in prompts.fill_null("").to_pylist()]
    keys = [turns.pop(0) for turns in later]
    while True:
        counts = Counter(keys)
        most = GREETING_SHARE * len(keys)
        greeted = [row for row, key in enumerate(keys) if later[row] and counts[key] > most]
        if not greeted:
            return pa.array(keys, pa.large_string())
        for row in greeted:
            keys[row] += "\n" + later[row].pop(0)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.large_string())


def _turns(prompt: str) -> list[str]:
    """What is said before each response."""
    turns = [""]
    for message in messages_of(prompt):
        if message["role"] == "assistant":
            turns.append("")
        else:
            turns[-1] += " " + message["content"]
    return [plain(turn) for turn in turns]


def _layout(names: list[str], settings: DataSettings, new: bool) -> tuple[list[str], str | None]:
    """The columns that hold the prompt, and the one that holds the response.

    A column of whole conversations is both.
    """
    asked_prompt, asked_response = settings.input or PROMPT, str(settings.target or RESPONSE)
    usual = [PROMPT, RESPONSE, "messages", "instruction", "input", "output"]
    found = match([asked_prompt], names) | match([asked_response], names) | match(usual, names)
    for asked, default in ((asked_prompt, PROMPT), (asked_response, RESPONSE)):
        if not new and asked != default and asked not in found:
            raise unknown("column", asked, names)

    prompt = found.get(asked_prompt) or found.get(PROMPT)
    response = found.get(asked_response) or found.get(RESPONSE)
    if prompt and response:
        return [prompt], response
    if asked_prompt != PROMPT and asked_prompt in found and not new:
        return [found[asked_prompt]], found[asked_prompt]
    if "messages" in found and not (new and prompt):
        return [found["messages"]], found["messages"]
    response = response or found.get("output")
    if "instruction" in found and (response or new):
        return [found[name] for name in ("instruction", "input") if name in found], response
    if prompt and new:
        return [prompt], None
    if new:
        fix = f"Put the prompts in a column named {asked_prompt!r}."
    else:
        fix = (
            "Name the two columns with --data.input=COLUMN --data.target=COLUMN. Columns named "
            "prompt and completion, messages, or instruction, input and output are found unasked."
        )
    raise UserError(f"cannot tell the prompts and responses among: {listed(names)}.\n  {fix}")


def _from_text(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """One user message for each row: an instruction, then a blank line and its input, if any."""
    prompts = as_text(columns[0]).fill_null("")
    for column in map(as_text, columns[1:]):
        joined = pc.binary_join_element_wise(prompts, column, pa.scalar("\n\n", column.type))
        prompts = pc.if_else(_is_blank(column), prompts, joined)
    return pc.utf8_ltrim(prompts, CONVERSATION)


def _from_messages(rows: Rows, source: str, target: str | None, new: bool) -> list[pa.ChunkedArray]:
    """Prompts and responses from columns that hold lists of messages."""
    prompts: list[str] = []
    responses: list[str | None] = []
    columns = rows.table.select(list(dict.fromkeys([source, target or source])))
    for batch in columns.to_batches(4096):
        for cells in batch.to_pylist():
            try:
                messages = _messages(cells[source], source, None if source == target else "user")
                if target and target != source and not (new and cells[target] is None):
                    messages += _messages(cells[target], target, "assistant")
                prompt, response = _divided(messages, new)
            except _Malformed as error:
                raise _refusal(rows, len(prompts), str(error)) from None
            prompts.append(prompt)
            responses.append(response)
    return [pa.chunked_array([texts], pa.large_string()) for texts in (prompts, responses)]


def _messages(cell: Any, name: str, role: str | None) -> list[Message]:
    """A cell's checked messages. Plain text is one message of `role`, or else must be JSON."""
    if isinstance(cell, str) and role:
        return [{"role": role, "content": cell}]
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except ValueError:
            raise _Malformed(
                f"has text in {name!r} that is no list of messages (if it is a prompt, name the "
                "responses' column with --data.target)"
            ) from None
    if not isinstance(cell, list) or not cell:
        raise _Malformed(f"has no list of messages in {name!r}")
    for message in cell:
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise _Malformed(f"has a message whose role is none of {', '.join(ROLES)}")
        if not isinstance(message.get("content"), str):
            raise _Malformed("has a message whose content is missing or is not text")
        if message.get("tool_calls"):
            raise _Malformed("has tool_calls, which must be written into the message's content")
    return [{"role": message["role"], "content": message["content"]} for message in cell]


def _divided(messages: list[Message], new: bool) -> tuple[str, str | None]:
    """A conversation's stored prompt, and its last response."""
    roles = [message["role"] for message in messages]
    if new and roles[-1] != "assistant":
        before, response = messages, None
    elif "assistant" in roles:
        last = len(roles) - 1 - roles[::-1].index("assistant")
        before, response = messages[:last], messages[last]["content"]
    else:
        raise _Malformed("has no message from the assistant")
    if not before or before[0]["role"] == "assistant":
        raise _Malformed("has no message before the assistant's first")
    if len(before) == 1 and before[0]["role"] == "user":
        return before[0]["content"].lstrip(CONVERSATION), response
    return CONVERSATION + json.dumps(before, ensure_ascii=False), response


def _is_blank(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.equal(pc.utf8_trim_whitespace(texts), "").fill_null(True)


def _require(rows: Rows, wrong: pa.ChunkedArray, problem: str) -> None:
    found = np.flatnonzero(wrong.to_numpy())
    if len(found) > 1:
        problem += f", nor have {len(found) - 1:,} more"
    if len(found):
        raise _refusal(rows, int(found[0]), problem)


def _blank_responses(rows: Rows, blank: pa.ChunkedArray, name: str | None) -> list[Finding]:
    found = np.flatnonzero(blank.to_numpy())
    if not len(found):
        return []
    message = (
        f"{len(found):,} of {len(blank):,} responses are empty, and their rows are left unused. "
        f"The first is {place_of(rows, int(found[0]))}."
    )
    fix = "fill them in, or delete those rows"
    return [Finding("empty-responses", "data", "warning", name or "", message, fix)]


def _refusal(rows: Rows, row: int, problem: str) -> UserError:
    return UserError(f"{place_of(rows, row)} {problem}.\n  Mend or delete it.")
