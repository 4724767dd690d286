"""The `heldout` command. It imports nothing heavy until a verb needs it."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from difflib import get_close_matches
from typing import Any, NoReturn

from heldout import api, startup
from heldout.config.schema import Recipe
from heldout.errors import UserError, unknown
from heldout.runs.fit.signals import Interrupted

KEYS = """keys, as --KEY=VALUE (--print_config shows them all):
  seed, allow, init_from
  data.source, data.target, data.id, data.group, data.time, data.split, data.drop
  model, model.width, model.depth, model.dropout, module, datamodule
  optimizer.lr, optimizer.weight_decay, optimizer.l1, optimizer.l2, stopping.patience
  trainer.max_epochs, and any other argument of Lightning's Trainer"""
RECIPES = "a YAML file, or digits, table, images, text, sft, fashion; then ddp and so on"
WITHOUT_KEYS = ("predict", "export", "evaluate", "refit", "compare", "sbatch")


class Parser(argparse.ArgumentParser):
    """A parser that lists its flags in `options`, since any other flag is a recipe key."""

    def __init__(self, **settings: Any) -> None:
        self.options: list[str] = []
        super().__init__(**settings)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self.options += action.option_strings
        return action

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.\n  See: {self.prog} --help")


def parsers() -> tuple[Parser, dict[str, Parser]]:
    top = Parser(prog="heldout", description="Validation scores you can believe.")
    group = top.add_subparsers(dest="verb", metavar="VERB")

    def verb(name: str, summary: str | None = None, recipes: bool = False) -> Parser:
        summary = summary or getattr(api, name).__doc__.splitlines()[0]
        parser = group.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=KEYS if recipes else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if recipes:
            parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=RECIPES)
            parser.add_argument("--config", action="append", default=[], help="one more recipe")
            parser.add_argument(
                "--print_config", action="store_true", help="show the merged recipe"
            )
        return parser

    def as_json(parser: Parser) -> None:
        parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")

    verb("train", recipes=True).add_argument("--out", metavar="RUN", help="absent or empty")
    verb("resume").add_argument("run", metavar="RUN")
    final = verb("final")
    final.add_argument("run", metavar="RUN")
    final.add_argument("--reason", help="why this test set gets another look; goes in the ledger")
    refit = verb("refit")
    refit.add_argument("run", metavar="RUN")
    refit.add_argument("--out", metavar="RUN", help="absent or empty")
    evaluate = verb("evaluate")
    evaluate.add_argument("run", metavar="RUN")
    evaluate.add_argument("source", metavar="INPUT", help="new rows, with or without labels")
    evaluate.add_argument("--out", metavar="DIR", help="for its page")
    as_json(evaluate)
    predict = verb("predict")
    predict.add_argument("run", metavar="RUN")
    predict.add_argument("source", metavar="INPUT")
    predict.add_argument("--out", metavar="FILE", required=True, help=".csv or .parquet")
    export = verb("export")
    export.add_argument("run", metavar="RUN")
    export.add_argument("out", metavar="DIR", help="absent or empty")
    audit = verb("audit", recipes=True)
    audit.add_argument("--against", metavar="FILE", help="a benchmark to look for in the texts")
    as_json(audit)
    study = verb("study", recipes=True)
    study.add_argument(
        "--vary", action="append", default=[], metavar="KEY=V1,V2", help="an arm for each value"
    )
    study.add_argument("--folds", type=int, metavar="K", help="cross-validate")
    study.add_argument("--tune-lr", action="store_true", help="choose each arm's learning rate")
    tune = verb("tune", recipes=True)
    forms = "A,B,C or LOW:HIGH or log:LOW:HIGH (else the recipe's space)"
    tune.add_argument("--search", action="append", default=[], metavar="KEY=VALUES", help=forms)
    tune.add_argument("--trials", type=int, default=40, metavar="N", help="(40)")
    tune.add_argument("--folds", type=int, metavar="K", help="of a trial (3 on few rows, else 1)")
    for each in (study, tune):
        each.add_argument("--seeds", type=int, default=5, metavar="N", help="for each arm (5)")
        each.add_argument("--metric", help="the score to judge by, if not the task's own")
        each.add_argument("--out", metavar="DIR", help="new, or one to continue or extend")
        as_json(each)
    diagnose = verb("diagnose", recipes=True)
    diagnose.add_argument("--out", metavar="DIR", help="for its runs and its page")
    as_json(diagnose)
    for each in (study, tune, diagnose):
        each.add_argument("--workers", type=int, metavar="N", help="at once (one a core or GPU)")
    compare = verb("compare")
    # Named as the recipes are, since both become the verb's positional arguments.
    compare.add_argument("recipes", nargs="*", metavar="RUN", help="a run, or a folder of runs")
    compare.add_argument(
        "--wandb", metavar="ENTITY/PROJECT", help="read from W&B; a RUN is then a name, id or group"
    )
    compare.add_argument("--report", action="store_true", help="also save a Report in that project")
    compare.add_argument("--metric", help="the score to show, if not the first run's own")
    compare.add_argument("--out", metavar="FILE.html", help="the page (runs/compare.html)")
    as_json(compare)
    verb("check", "Run your own PyTorch or Lightning script unchanged, under the guards.")
    verb("sbatch", "Print a SLURM script that trains, and requeues before the time limit.")
    return top, group.choices


def parse(words: Sequence[str]) -> tuple[str, dict[str, Any], dict[str, str]]:
    """Split a command line into the verb (subcommand), its arguments, and the recipe keys."""
    top, by_verb = parsers()
    if not words or words[0] in ("-h", "--help"):
        top.parse_args(["--help"])
    if words[0] not in by_verb:
        raise unknown("verb", words[0], by_verb)
    parser = by_verb[words[0]]
    keys: dict[str, str] = {}
    own, rest = [], iter(words[1:])
    options = parser.options
    for word in rest:
        name, equals, value = word.partition("=")
        if not word.startswith("--") or name in options:
            own.append(word)
            continue
        if words[0] in WITHOUT_KEYS or _is_misspelt(name, options):
            raise unknown("option", name, options)
        if not equals:
            value = next(rest, "--")
            if value.startswith("--"):
                raise UserError(f"{name} has no value.\n  Write it as {name}=VALUE.")
        key = name.removeprefix("--")
        if key.endswith("+") and key in keys:  # a list that is added to twice
            value = f"[{keys[key].strip('[]')}, {value}]"
        keys[key] = value
    return words[0], vars(parser.parse_intermixed_args(own)), keys


def _is_misspelt(name: str, options: Iterable[str]) -> bool:
    is_key = name[2:].split(".")[0] in Recipe.__dataclass_fields__  # --seed is not --seeds
    return not is_key and bool(get_close_matches(name, options, 1, 0.8))


def run(words: Sequence[str]) -> None:
    if words and words[0] == "check":  # the script's own arguments pass through untouched
        from heldout_callbacks.__main__ import main as check

        sys.exit(check(list(words[1:])))
    verb, arguments, keys = parse(words)
    recipes = [*arguments.pop("recipes", ()), *arguments.pop("config", ())]
    as_json = arguments.pop("json", False)
    if verb == "sbatch" or arguments.pop("print_config", False):
        from heldout import recipe

        script = recipe.shipped_folder() / "slurm.sbatch"
        text = (
            script.read_text() if verb == "sbatch" else recipe.to_yaml(recipe.load(recipes, keys))
        )
        print(text, end="")
        return
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = getattr(api, verb)(*recipes, **arguments, **keys)
    if verb == "predict":
        print(f"Wrote {len(result):,} predictions to {arguments['out']}")
    elif verb == "export":
        print(f"Wrote {result}")
    elif as_json:
        print(json.dumps(result.to_json()))
    elif verb in ("audit", "evaluate"):
        print(result)


def format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    """The warning as one line, without its place in the code. A finding has its own prefix."""
    if hasattr(message, "finding"):
        return f"{message}\n"
    return f"warning: {message}\n"


def main(words: Sequence[str] | None = None) -> None:
    if words is None:  # run as a program, and not called from other Python code
        startup.own_process()
    warnings.formatwarning = format_warning
    try:
        run(sys.argv[1:] if words is None else words)
    except UserError as error:
        _leave(f"error: {error}", 2)
    except Interrupted as stop:
        _leave(str(stop), 128 + stop.number)
    except KeyboardInterrupt:
        _leave("Stopped.", 130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except RuntimeError as error:
        # A GuardError is recognized by its attribute: importing the class would import torch.
        if not hasattr(error, "finding"):
            raise
        _leave(str(error.finding), 1)


def _leave(message: str, code: int) -> NoReturn:
    if message:
        print(message, file=sys.stderr)
    sys.exit(code)
