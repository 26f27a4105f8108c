"""A training step of a small Qwen3.5 and a small mixture of experts: Ferrax against transformers.

transformers writes a random checkpoint of each, which every contender loads in a process of its
own, and trains in float32 with AdamW on all parameters. transformers uses SDPA attention, grouped
products for the experts and fused AdamW. It runs eagerly and under `torch.compile`, and the ratios
refer to the faster. Memory is the process's peak, compilation included, less what it held after its
imports. The first and the last loss show that all did the same work.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from finetuning import pytorch_step, resident, timed

LENGTH, VOCABULARY, RATE, WEIGHT_DECAY = 1024, 4096, 1e-4, 1e-4
FAMILIES = ("qwen3_5_text", "qwen3_moe")


def sizes(family: str, width: int, layers: int) -> dict[str, Any]:
    shared = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": width // 4,
        "tie_word_embeddings": True,
    }
    if family == "qwen3_moe":  # the proportions of Qwen3-30B-A3B, with half of its experts
        experts = {"num_experts": 64, "num_experts_per_tok": 8}
        return shared | experts | {"moe_intermediate_size": width * 3 // 8}
    # Those of Qwen3.5 0.8B, with three recurrent layers to each of attention.
    heads = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 8)
    features = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), width // 4)
    return shared | heads | features | {"intermediate_size": width * 7 // 2}


def write_checkpoint(family: str, width: int, layers: int, folder: str) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes(family, width, layers))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def ferrax(folder: str, ids: np.ndarray) -> Callable[[], float]:
    import optax
    from flax import nnx

    import ferrax as fx

    @fx.compile(donate=True)
    def step(model: Any, optimizer: Any, ids: Any, targets: Any) -> Any:
        loss, grads = fx.value_and_grad(lambda m: m.loss(ids, targets))(model)
        optimizer.update(model, grads)
        return loss

    model = fx.models.load(folder)
    optimizer = nnx.Optimizer(model, optax.adamw(RATE, weight_decay=WEIGHT_DECAY), wrt=nnx.Param)
    targets = np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
    return lambda: float(step(model, optimizer, ids, targets))


def pytorch(folder: str, ids: np.ndarray, mode: str) -> Callable[[], float]:
    import torch
    import transformers

    # Strong decays leave subnormal numbers, which are slow. XLA flushes them too.
    torch.set_flush_denormal(True)
    # Eager experts took five times as long, and "batched_mm" copies an expert for each token.
    has_experts = hasattr(transformers.AutoConfig.from_pretrained(folder), "num_experts")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="sdpa",
        experts_implementation="grouped_mm" if has_experts else None,
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=WEIGHT_DECAY, fused=True)
    model = torch.compile(model, dynamic=False) if mode == "compiled" else model
    tokens = torch.tensor(ids)
    return lambda: pytorch_step(model, optimizer, tokens)


def contend(
    family: str, folder: str, library: str, mode: str, batch: int, rounds: int
) -> dict[str, Any]:
    """Runs in the contender's own process."""
    package = family.removesuffix("_text")
    ours, theirs = ["ferrax.models", "optax"], [f"transformers.models.{package}.modeling_{package}"]
    for module in ours if library == "Ferrax" else theirs:
        __import__(module)
    before = resident("VmRSS")
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(batch, LENGTH))
    step = ferrax(folder, ids) if library == "Ferrax" else pytorch(folder, ids, mode)
    losses, times = timed(step, rounds)
    return {"losses": (losses[0], losses[-1]), **times, "bytes": resident("VmHWM") - before}


def measured(family: str, folder: str, library: str, mode: str, batch: int, rounds: int) -> Any:
    """A contender's results, or None if it failed, with its error on the terminal."""
    command = [sys.executable, __file__, family, "--batch", str(batch), "--rounds", str(rounds)]
    done = subprocess.run(
        [*command, "--as", folder, library, mode], stdout=subprocess.PIPE, check=False, text=True
    )
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def compare(family: str, runs: dict[tuple[str, str], Any]) -> None:
    """Print a table of runs, each against the fastest of transformers."""
    from harness import markdown

    peers = [run for (library, _), run in runs.items() if run and library != "Ferrax"]
    peer = min(peers, key=lambda run: run["later"], default=None)
    if peer is None:
        sys.exit(f"transformers did not run {family}, so there is nothing to compare with.")

    def cells(run: dict[str, Any]) -> list[str]:
        return [
            *("{:.2f} ({:.2f})".format(*run[when]) for when in ("first", "later")),
            f"{peer['later'][0] / run['later'][0]:.2f}",
            f"{run['bytes'] / peer['bytes']:.2f} ({run['bytes'] / 2**30:.2f} GiB)",
            "{:.4f} to {:.4f}".format(*run["losses"]),
        ]

    header = [family, "First, s (CPU s)", "Later, s (CPU s)", "Speed-up", "Memory", "Loss"]
    rows = [
        [", ".join(name), *(cells(run) if run else ["failed"] * 5)] for name, run in runs.items()
    ]
    print(markdown(header, rows), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", choices=list(FAMILIES), help="by default, both")
    parser.add_argument("--batch", type=int, default=1, help="the number of sequences")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--as", dest="contender", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        folder, library, mode = args.contender
        print(json.dumps(contend(args.family, folder, library, mode, args.batch, args.rounds)))
        return
    from harness import hardware

    print(hardware())
    print(f"A step on {args.batch} x {LENGTH} tokens, {args.layers} layers of width {args.width}\n")
    for family in [args.family] if args.family else FAMILIES:
        modes = ["eager"] if args.no_compile else ["eager", "compiled"]
        names = [("Ferrax", "plain"), *(("transformers", mode) for mode in modes)]
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(family, args.width, args.layers, folder)
            compare(
                family,
                {name: measured(family, folder, *name, args.batch, args.rounds) for name in names},
            )


if __name__ == "__main__":
    main()
