"""The `ferrax` command. Parsing imports no JAX, so `--help` and a typo answer at once."""

import argparse
import importlib
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import ferrax
from ferrax.cli import _process
from ferrax.cli._output import BadInput, described, one_line

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}. See {self.prog} --help.\n")


def _at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and minimum <= int(text) < 2**31):
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {minimum} to {2**31 - 1}, not {text!r}"
            )
        return int(text)

    return parse


def _number(allow_zero: bool = False) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (0 < (value := float(text)) < math.inf or (allow_zero and value == 0)):
            least = "0 or more" if allow_zero else "above 0"
            raise argparse.ArgumentTypeError(f"expected a number that is {least}, not {text!r}")
        return value

    return number


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)  # unlike codecs.lookup, this also refuses codecs such as base64
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{name!r} is not a text encoding. Use a name such as utf-8, cp1250 or shift_jis"
        ) from None
    return name


def _column(text: str) -> tuple[str, str]:
    key, sign, name = text.partition("=")
    if not (key and sign):
        raise argparse.ArgumentTypeError(f"expected KEY=NAME, as in prompt=question, not {text!r}")
    return key, name


_COUNT: dict[str, Any] = {"type": _at_least(1), "metavar": "N"}
_TUNED: dict[str, Any] = {
    "metavar": "MODEL",
    "help": "a name on the hub, or a folder with a model or an adapter",
}
_STORAGE = ["nf4", "none"]


def _add_plan_options(sub: argparse.ArgumentParser) -> None:
    """The options that decide how much memory a run takes."""
    add = sub.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add("--batch-size", **_COUNT, help="packed rows in an update. By default, by the data's size")
    add("--full", action="store_true", help="train every weight, and no adapters")
    add("--rank", **_COUNT, help="of the adapters. Default: 8")
    add("--alpha", type=_number(), help="scales them by ALPHA / rank. Default: 16")
    add("--targets", nargs="+", metavar="LAYER", help="such as q_proj v_proj. Default: all-linear")
    add("--quantize", choices=_STORAGE, help="the base weights. By default only if they must be")
    for option, purpose in {
        "--remat": "recompute each block",
        "--offload": "also keep each block's input in host memory",
    }.items():
        add(option, action=argparse.BooleanOptionalAction, help=f"{purpose}. By default if need be")


def _add_data_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("data", metavar="DATA", help="a JSON, JSON Lines, CSV or Parquet file, or a hub data set")
    add(
        "--columns",
        type=_column,
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=NAME",
        help="the data's own names, as in prompt=question completion=answer",
    )
    add("--subset", metavar="NAME", help="of a data set on the hub")
    add("--split", metavar="NAME", help="of a data set on the hub. Default: train")
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the model's")
    add("--beta", type=_number(), help="of DPO, for preferences. Default: 0.1")


def _add_finetune_options(sub: argparse.ArgumentParser) -> None:
    _add_plan_options(sub)
    _add_data_options(sub)
    add = sub.add_argument
    add("--out", metavar="DIR", required=True, help="for the result. A stopped run resumes there")
    add("--merge", action="store_true", help="also write the merged model, to DIR/merged")
    add("--epochs", **_COUNT, help="by default 2, and more for a small file")
    add("--max-steps", **_COUNT, help="end after this many updates")
    add("--learning-rate", type=_number(), metavar="RATE", help="by default, by the model's size")
    add("--validation", metavar="FILE", help="held-out records. By default a tenth of DATA")
    add("--validation-split", metavar="NAME", help="hold out this split of a data set on the hub")
    add("--validate-every", **_COUNT, help="updates, besides each epoch. By default about 100")
    add("--keep-best", action="store_true", help="save the weights with the lowest held-out loss")
    add("--tensorboard", action="store_true", help="write curves to DIR/logs")


def _add_generate_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("model", **_TUNED)
    # With nargs="?", Python before 3.12.7 would refuse a prompt that follows an option.
    chat = "without one, each line of standard input is a turn of a chat"
    add("prompt", metavar="[PROMPT]", help=chat).required = False
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-new-tokens", **_COUNT, default=256, help="default: 256")
    add(
        "--temperature",
        type=_number(allow_zero=True),
        metavar="T",
        help="0 takes the likeliest token. By default as the model's generation config says",
    )
    add("--top-k", **_COUNT, help="sample among this many tokens")
    add("--top-p", type=_number(), metavar="P", help="sample within this share of probability")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ferrax", description="Deep learning on JAX with verified gradients.")
    parser.add_argument("--version", action="version", version=f"ferrax {ferrax.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    train = command("train", "train a model on your data, or on the bundled digits")
    train.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help="a CSV, TSV, Parquet or NPZ file, or a folder of IDX files",
    )
    train.add_argument(
        "--target", metavar="COLUMN", help="what to predict: a name, or a number from 0"
    )
    train.add_argument(
        "--epochs", type=_at_least(1), metavar="N", help="by default, by the data's size"
    )
    train.add_argument("--seed", type=_at_least(0), default=0, metavar="N", help="default: 0")
    train.add_argument("--out", metavar="DIR", help="keep the model there, for ferrax predict")
    train.add_argument("--onnx", action="store_true", help="also write DIR/model.onnx")
    train.add_argument(
        "--task", choices=["classification", "regression"], help="by default, by the target"
    )
    for option, purpose in {
        "--text": "read as categories",
        "--ignore": "leave out",
        "--keep": "use though it seems to number the rows",
    }.items():
        train.add_argument(
            option, action="append", default=[], metavar="COLUMN", help=f"a column to {purpose}"
        )

    predict = command("predict", "apply a trained model to new rows, and print CSV")
    predict.add_argument("model", metavar="DIR", help="from ferrax train --out")
    predict.add_argument("data", metavar="DATA", help="a table with the same columns, or arrays")

    for sub in (train, predict):
        sub.add_argument(
            "--header",
            action=argparse.BooleanOptionalAction,
            help="whether the first row holds names",
        )
        sub.add_argument(
            "--decimal",
            choices=[".", ","],
            metavar="MARK",
            help="'.' or ',', if a number could be read both ways",
        )
        sub.add_argument(
            "--encoding",
            type=_text_encoding,
            metavar="NAME",
            help="a table's text encoding, such as cp1250. By default it is detected",
        )

    finetune = command("finetune", "tune a language model on your chats, text or preferences")
    _add_finetune_options(finetune)
    evaluate = command("evaluate", "give the loss of a language model or an adapter on your data")
    evaluate.add_argument("model", **_TUNED)
    _add_data_options(evaluate)
    generate = command("generate", "stream a language model's answer to a prompt, or hold a chat")
    _add_generate_options(generate)
    plan = command("plan", "show how finetune would fit a model on a device, without its weights")
    _add_plan_options(plan)
    plan.add_argument("--gpu", help="t4, l4, a100-40gb, a100 or h100. By default the one at hand")
    plan.add_argument(
        "--host-memory",
        type=_number(),
        metavar="GIB",
        help="of that GPU's host. By default free Colab's for a T4, and otherwise no limit",
    )
    for sub in (evaluate, generate):
        sub.add_argument(
            "--quantize", choices=_STORAGE, help="the weights. By default as an adapter was trained"
        )
    for sub in (finetune, evaluate, plan):
        sub.add_argument(
            "--max-length", type=_at_least(2), metavar="N", help="of an example. Default: 2048"
        )
    for sub in (finetune, evaluate, generate, plan):
        sub.add_argument(
            "--dtype",
            choices=["bfloat16", "float16", "float32"],
            help="of the model. By default bfloat16, or float16 on a GPU without it, or float32",
        )
    for sub in (finetune, generate):
        sub.add_argument("--seed", type=_at_least(0), default=0, metavar="N", help="default: 0")

    export = command("export", "write a language model for llama.cpp and Ollama")
    export.add_argument("model", **_TUNED)
    export.add_argument("--gguf", metavar="FILE", required=True, help="such as model.gguf")
    export.add_argument(
        "--type",
        choices=["f16", "q8_0", "q4_0"],
        default="f16",
        help="of the weights, which take 16, 8.5 or 4.5 bits each. Default: f16",
    )

    check = command("check", "test gradient rules, and exit 1 if one fails")
    check.add_argument(
        "target",
        nargs="?",
        metavar="TARGET",
        help="MODULE:NAME or FILE.py:NAME; MODULE or FILE.py for every rule in it; or the name of "
        "a Ferrax op. By default, all of Ferrax's",
    )
    check.add_argument(
        "--device",
        action="store_true",
        help="test the device that JAX finds instead: slopes, implementations and a short fit",
    )
    check.add_argument(
        "--shape",
        action="append",
        default=[],
        help="one for each array argument, such as 8x3, or () for a scalar. By default 4x4",
    )
    check.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32", "float64"], help="of those arrays"
    )
    check.add_argument("--strict", action="store_true", help="fail fragile rules too")
    check.add_argument(
        "--jobs", **_COUNT, help="without a TARGET, ops at a time. By default one a core, up to 4"
    )
    check.add_argument(
        "--no-progress", dest="progress", action="store_false", help="do not show progress"
    )
    check.add_argument("--seed", type=_at_least(0), default=0, metavar="N", help="default: 0")

    rules = command("rules", "list each op with its gradient formula")
    rules.add_argument("--markdown", action="store_true", help="print a Markdown table")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Returns 0, or 1 for a failed check, or 2 for bad input or a failed write.

    In a notebook, call this, as in `main(["check", "--device"])`. A second process could not use
    the accelerator that the notebook holds.

    `train` and `predict` read a table by these rules, besides those in the manual. A row number in
    a message is a line number of the file.

    - The delimiter may be a comma, a semicolon, a tab, a bar or spaces. A byte-order mark, blank
      rows, a title, quotes, spaces, decimal commas, thousands separators and a `%` or currency sign
      on every cell of a column make no difference. `(5)` is -5, as in accounts.
    - UTF-8, UTF-16, Windows-1252 and, with a byte-order mark, UTF-32 are detected. Windows-1252 is
      a guess, as other code pages look the same, so a note says when it was used. A table that does
      not decode, or that looks like noise, such as one of accented capitals alone, is refused until
      `--encoding` gives Python's name for its encoding.
    - `1,234` or `1.234` is read as the rest of its column shows, or else the other columns, the
      training rows or the delimiter: the decimal mark is a comma between semicolons, and otherwise
      a point. A note gives each guess that does not read `1.234` as written. A guess that would
      multiply the number by 1,000, with no support or against the delimiter, is an error until
      `--decimal` is given.
    - An empty cell, `?`, `NA`, `N/A`, `#N/A`, `<NA>`, `NaN` or `null` is missing. In a `--text`
      column only an empty cell is.
    - In Parquet, the types decide what is a number and what is text, and only a null, a NaN or an
      empty string is missing. A duration is read in seconds. Columns of lists or bytes, and a
      DataFrame's unnamed index, are left out.
    - A row of empty cells is left out of training. `predict` gives it a prediction, so that the
      output stays in line with the rows. An empty line counts as such a row only between the rows
      of a table with one column.
    - A last row that says `Total` or `Sum`, or mostly holds its columns' sums, is left out of
      training.
    - Whole numbers with codes such as `PC 17599` in a tenth of the cells or more are text. Any
      other word is an error in a column that is at least half numbers, or that has five different
      numbers for each different word.
    - A column is a row id if it holds whole numbers that never repeat, and is an unnamed first
      column or is named like `id`, `order_id`, `index`, `row`, `No.` or `#`. So is a column of any
      name that counts the rows of a table that is grouped by class. Other whole numbers that rise
      or fall throughout, beside a sorted target, get a note.
    - A column whose numbers never vary, or whose text never repeats, in the training rows has no
      effect, and new rows may lack it.
    - Extreme outliers, which lie beyond the middle 98% by 50 times its width, are left out when a
      column's range and scale are computed.
    - Classes keep their spelling: `3.1` and `3.10` are two, and so are `7` and `007`, but `1` and
      `1.0` are one. With `--json` they are numbers if all of them print as they were written, and
      otherwise strings. Notes name the classes that have one row, or that differ only in letter
      case. A text target that averages fewer than two rows a value is refused without `--task`.
    - In `predict`, names and categories match in any letter case, and the category `3` matches
      `3.0`. With no header, new rows have either every column of the training table, or only the
      model's inputs. A column must keep its `%`, and may drop its currency but not change it. A
      printed label that a spreadsheet would take for a formula gets a leading `'`.
    """
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    if args.command in ("finetune", "evaluate", "generate"):
        _process.prepare()
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of a label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _process.quiet_libraries(args.command):
            status = importlib.import_module(f"ferrax.cli._{args.command}").run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `ferrax rules | head`
        _discard_output()
        return 141
    except (BadInput, OSError) as error:
        try:
            sys.stdout.flush()
        except OSError:  # standard output is a file on a full disk
            _discard_output()
        print(f"ferrax {args.command}: {one_line(described(error))}", file=sys.stderr)
        return 2


def _discard_output() -> None:
    """Python would otherwise try to write it once more as it exits, and print that error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
