"""Text generation on CPU: Ferrax against transformers, in new tokens a second.

transformers runs in float32 with SDPA attention under inference mode, in two ways: with its
growing cache, and with a static cache and `torch.compile`. Compilation is not timed.
"""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from harness import hardware, markdown, take_turns

import ferrax as fx

CASES = [(1, 1), (8, 1), (1, 4), (8, 4)]  # batch, beams


def peers(source: str, compiled: bool) -> dict[str, Any]:
    eager = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="sdpa"
    ).eval()
    eager.generation_config.eos_token_id = None  # so that every call does the same work
    if not compiled:
        return {"transformers": eager}
    static = copy.deepcopy(eager)
    static.generation_config.cache_implementation = "static"
    static.forward = torch.compile(static.forward, dynamic=False)
    torch.compiler.config.recompile_limit = 4 * len(CASES)
    return {"transformers": eager, "transformers, compiled": static}


@torch.inference_mode()
def new_tokens(model: Any, prompts: np.ndarray, **options: int) -> list[list[int]]:
    ids = torch.tensor(prompts)
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return rows[:, ids.shape[1] :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="name or folder")
    parser.add_argument("--prompt", type=int, default=32, help="tokens in each prompt")
    parser.add_argument("--new", type=int, default=32, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ours, theirs = fx.models.load(args.model), peers(args.model, not args.no_compile)

    rows = []
    for batch, beams in CASES:
        prompts = np.random.default_rng(0).integers(ours.vocab_size, size=(batch, args.prompt))
        options = {"max_new_tokens": args.new, "num_beams": beams}
        calls: dict[str, Callable[[], object]] = {
            "Ferrax": functools.partial(ours.generate, prompts, eos_token_id=[], **options)
        }
        for name, model in theirs.items():
            calls[name] = functools.partial(new_tokens, model, prompts, **options)
        first, *others = (call() for call in calls.values())
        seconds = {name: t.median for name, t in take_turns(calls, args.rounds, warmup=1).items()}
        rows.append(
            [
                "greedy" if beams == 1 else f"{beams} beams",
                str(batch),
                *(f"{batch * args.new / s:.0f}" for s in seconds.values()),
                f"{min(seconds[name] for name in theirs) / seconds['Ferrax']:.2f}",
                "yes" if all(tokens == first for tokens in others) else "no",
            ]
        )
    print(f"{hardware()}; torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{args.model}: {args.new} new tokens after {args.prompt}, in tokens a second\n")
    print(markdown(["Search", "Batch", "Ferrax", *theirs, "Speed-up", "Same tokens"], rows))


if __name__ == "__main__":
    main()
