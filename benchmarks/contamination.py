"""How many planted benchmark rows the overlap search finds, and how many clean ones it accuses.

    python benchmarks/contamination.py TRAIN TEST COLUMN [--rows 1000000]

TRAIN and TEST are JSON Lines or CSV files with the text in COLUMN, such as GSM8K's `question`.
A fifth of the test rows are planted among the training rows, in each of several ways. With
--rows, the training texts are recombined into that many, to time the search.
"""

import argparse
import random
import time

import pandas as pd
import pyarrow as pa

from heldout.probes.overlap import find_overlaps

INSTRUCTION = (
    "You are a careful assistant. Read the request below, think about it step by step, show each "
    "step on a line of its own, check your work once more, and then give the final answer alone "
    "on the last line, with no other words after it.\n\n"
)


def same(text: str) -> str:
    return text


def respaced(text: str) -> str:
    return text.upper().replace(" ", "  ").replace(",", " ,").replace(".  ", ".\n")


def edited(text: str) -> str:
    words = text.split()
    words[len(words) // 2] = "something"
    return " ".join(words)


def instructed(text: str) -> str:
    return INSTRUCTION + text


# What is done to the planted rows, to the other training rows, and to the benchmark's rows.
CASES = {
    "verbatim": (same, same, same),
    "new prefix": (lambda text: "Here is a task for you. Please solve it: " + text, same, same),
    "case and spacing": (respaced, same, same),
    "prefix and suffix": (lambda text: f"Q: {text}\nAnswer briefly. A:", same, same),
    "one word changed": (edited, same, same),
    "instruction on all rows": (instructed, instructed, instructed),
    "instruction on the benchmark": (same, same, instructed),
    "another instruction on each": (instructed, instructed, lambda text: "Question: " + text),
}


def read(path: str, column: str) -> list[str]:
    frame = pd.read_json(path, lines=True) if path.endswith("l") else pd.read_csv(path)
    return list(dict.fromkeys(frame[column]))


def search(benchmark: list[str], training: list[str]) -> set[int]:
    found = find_overlaps(pa.chunked_array([benchmark]), pa.chunked_array([training]))
    return {overlap.row for overlap in found}


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("train", "test", "column"):
        parser.add_argument(name)
    parser.add_argument("--rows", type=int)
    arguments = parser.parse_args()
    train, test = (read(path, arguments.column) for path in (arguments.train, arguments.test))
    random.seed(0)
    planted = set(random.sample(range(len(test)), len(test) // 5))
    if arguments.rows:
        halves = [(text[: len(text) // 2], text[len(text) // 2 :]) for text in train]
        train = [
            f"{random.choice(halves)[0]} {row} {random.choice(halves)[1]}"
            for row in range(arguments.rows)
        ]
    for name, (plant, other, asked) in CASES.items():
        training = [*map(other, train), *(plant(test[row]) for row in planted)]
        start = time.process_time()
        found = search([asked(text) for text in test], training)
        print(
            f"{name:30} found {len(found & planted) / len(planted):6.1%}   false "
            f"{len(found - planted) / (len(test) - len(planted)):5.1%}   "
            f"{time.process_time() - start:5.1f} CPU s"
        )
        if arguments.rows:
            break


if __name__ == "__main__":
    main()
