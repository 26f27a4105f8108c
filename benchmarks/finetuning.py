"""A LoRA step and generation on a CPU: Ferrax against transformers with PEFT.

Each contender runs in a process of its own, in float32, with rank 8 on every linear layer of the
blocks and AdamW. transformers uses SDPA attention and fused AdamW, and with `--compile` also runs
under `torch.compile`, which takes minutes. Memory is the process's peak, less what it held after
its imports. `--h100` compiles a step of Llama 3 8B for that device, and runs nothing.
"""

import argparse
import dataclasses
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

RANK, ALPHA, BATCH, LENGTH, PROMPT, NEW = 8, 16, 2, 256, 32, 32
Calls = tuple[Callable[[], float], Callable[[], list[int]]]  # a step, and a generation


def resident(field: str) -> int:
    """The process's memory in bytes: now for "VmRSS", and at its peak for "VmHWM"."""
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def timed(call: Callable[[], Any], rounds: int) -> tuple[list[Any], dict[str, Any]]:
    """Each call's result, and the wall and CPU seconds of the first call and of the later ones."""
    results, seconds, processor = [], [], []
    for _ in range(1 + rounds):
        start = time.perf_counter(), time.process_time()
        results.append(call())
        seconds.append(time.perf_counter() - start[0])
        processor.append(time.process_time() - start[1])
    later = [statistics.median(x[1:] or x) for x in (seconds, processor)]
    return results, {"first": (seconds[0], processor[0]), "later": later}


def pytorch_step(model: Any, optimizer: Any, tokens: Any) -> float:
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def lora_step(model: Any) -> tuple[Any, Any]:
    """Add adapters to a Ferrax model, and return its compiled step and its optimizer."""
    import optax
    from flax import nnx

    import ferrax as fx

    @fx.compile(donate=True)
    def step(model: Any, optimizer: Any, ids: Any, targets: Any) -> Any:
        adapters = nnx.DiffState(0, nnx.LoRAParam)
        loss, grads = fx.value_and_grad(lambda m: m.loss(ids, targets), argnums=adapters)(model)
        optimizer.update(model, grads)
        return loss

    fx.nn.add_lora(model, RANK, ALPHA, rngs=nnx.Rngs(0))
    return step, nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.LoRAParam)


def ferrax(source: str, ids: np.ndarray, mode: str) -> Calls:
    import jax
    from flax import nnx

    import ferrax as fx

    model = fx.models.load(source, remat=mode == "remat")
    if mode == "load":
        size = sum(x.nbytes for x in jax.tree.leaves(model))
        return lambda: size, list
    if mode == "three times the layers":
        config = dataclasses.replace(
            model.config, num_layers=3 * model.config.num_layers, window=None
        )
        model.config, model.layers = config, jax.tree.map(lambda x: x.repeat(3, 0), model.layers)
    plain = nnx.clone(model) if mode == "generate" else None
    step, optimizer = lora_step(model)
    targets = np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
    options = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": []}
    return (
        lambda: float(step(model, optimizer, ids, targets)),
        lambda: plain.generate(ids[:1, :PROMPT], **options)[0],
    )


def pytorch(source: str, ids: np.ndarray, mode: str) -> Calls:
    import peft
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="sdpa"
    )
    tokens = torch.tensor(ids)
    if "generate" in mode:
        model.generation_config.eos_token_id = None  # so that every call does the same work
        if "compiled" in mode:
            model.generation_config.cache_implementation = "static"
            model.forward = torch.compile(model.forward, dynamic=False)
    else:
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        model = peft.get_peft_model(model, config).train()
        trained = [x for x in model.parameters() if x.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=1e-4, fused=True)
        model = torch.compile(model, dynamic=False) if mode == "compiled" else model

    def step() -> float:
        return pytorch_step(model, optimizer, tokens)

    @torch.inference_mode()
    def generate() -> list[int]:
        prompt = tokens[:1, :PROMPT]
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
        return model.generate(prompt, max_new_tokens=NEW, **options)[0, PROMPT:].tolist()

    return step, generate


def contend(source: str, library: str, mode: str, rounds: int) -> dict[str, Any]:
    """Runs in the contender's own process."""
    modules = (
        ["ferrax.models", "optax"]
        if library == "Ferrax"
        else ["peft", "transformers.models.llama.modeling_llama"]
    )
    for module in modules:
        __import__(module)
    before = resident("VmRSS")
    ids = np.random.default_rng(0).integers(1000, size=(BATCH, LENGTH))
    calls = (ferrax if library == "Ferrax" else pytorch)(source, ids, mode)
    results, times = timed(calls["generate" in mode], rounds)
    return {"result": results[0], **times, "bytes": resident("VmHWM") - before}


def measured(source: str, library: str, mode: str, rounds: int) -> dict[str, Any]:
    command = [sys.executable, __file__, source, "--rounds", str(rounds), "--as", library, mode]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def compare(title: str, runs: dict[tuple[str, str], dict[str, Any]]) -> None:
    """Print a table of runs, each against the fastest of transformers."""
    from harness import markdown

    peer = min((x for (name, _), x in runs.items() if name != "Ferrax"), key=lambda x: x["later"])
    rows = [
        [
            f"{library}, {mode}",
            *("{:.2f} ({:.2f})".format(*run[when]) for when in ("first", "later")),
            f"{peer['later'][0] / run['later'][0]:.2f}",
            f"{run['bytes'] / peer['bytes']:.2f} ({run['bytes'] / 2**30:.2f} GiB)",
            f"{run['result']:.4f}"
            if isinstance(run["result"], float)
            else str(run["result"] == peer["result"]),
        ]
        for (library, mode), run in runs.items()
    ]
    last = "Same tokens" if "generate" in next(iter(runs))[1] else "First loss"
    header = [title, "First, s (CPU s)", "Later, s (CPU s)", "Speed-up", "Memory", last]
    print(markdown(header, rows), end="\n\n", flush=True)


def compile_for_h100() -> None:
    import jax
    import jax.numpy as jnp
    from flax import nnx

    import ferrax as fx

    sizes = {"features": 4096, "mlp_features": 14336, "num_heads": 32, "num_layers": 32}
    config = fx.models.LlamaConfig(128256, **sizes, num_kv_heads=8, theta=5e5, epsilon=1e-5)
    steps = []

    def build() -> Any:
        model = fx.models.Llama(config, remat=True, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        step, optimizer = lora_step(model)
        steps.append(step)
        return model, optimizer

    state, ids = nnx.eval_shape(build), jax.ShapeDtypeStruct((1, 4096), jnp.int32)
    with fx.target("h100"):
        report = fx.explain(steps[0], *state, ids, ids)
    print("Llama 3 8B in bfloat16 with remat, a LoRA step on 4,096 tokens, compiled for an H100:")
    print(f"a peak of {report.peak_bytes / 2**30:.2f} GiB, on jax {jax.__version__}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also try torch.compile")
    parser.add_argument("--h100", action="store_true", help="needs JAX's CUDA plugin, and no GPU")
    parser.add_argument("--as", dest="contender", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        return print(json.dumps(contend(args.model, *args.contender, args.rounds)))
    if args.h100:
        return compile_for_h100()
    from harness import hardware

    print(f"{hardware()}\n{args.model}\n")
    steps = [("Ferrax", "plain"), ("Ferrax", "remat"), ("transformers", "eager")]
    steps += [("transformers", "compiled")] * args.compile
    runs = {x: measured(args.model, *x, args.rounds) for x in steps}
    compare(f"A step on {BATCH} x {LENGTH} tokens", runs)
    deep = measured(args.model, "Ferrax", "three times the layers", 0)["first"]
    ratio = deep[0] / runs[steps[0]]["first"][0]
    print(
        f"The first step with three times the layers: {deep[0]:.1f} s, {ratio:.2f} times as long\n"
    )
    loaded = measured(args.model, "Ferrax", "load", 0)
    print(f"Loading peaks at {loaded['bytes'] / loaded['result']:.2f} times the parameters' size\n")
    loops = [("Ferrax", "generate"), ("transformers", "generate")]
    loops += [("transformers", "generate, compiled")] * args.compile
    runs = {x: measured(args.model, *x, args.rounds) for x in loops}
    return compare(f"{NEW} greedy tokens after {PROMPT}", runs)


if __name__ == "__main__":
    main()
