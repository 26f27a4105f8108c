"""A graph layer's forward and backward pass on a CPU, in Ferrax and in PyTorch Geometric.

Each measurement has a process of its own, so that its peak memory can be read. The contenders take
turns for several rounds, and the medians are shown. PyTorch Geometric runs with a list of edges and
with a sparse matrix, and GCNConv caches its normalization. The faster of the two is compared.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil

FEATURES, HEADS, DEGREE = 64, 4, 10
LAYERS = ["GCNConv", "SAGEConv", "GATConv"]


def ferrax_step(name: str, x: np.ndarray, edges: np.ndarray) -> Callable[[], Any]:
    import jax
    from flax import nnx

    import ferrax as fx

    sizes = (FEATURES // HEADS, HEADS) if name == "GATConv" else (FEATURES,)
    layer = getattr(fx.nn, name)(FEATURES, *sizes, rngs=nnx.Rngs(0))
    step = fx.compile(fx.grad(lambda layer, *graph: (layer(*graph) ** 2).mean(), (0, 1)))
    graph = jax.block_until_ready(jax.device_put((x, *edges.astype(np.int32))))
    return lambda: jax.block_until_ready(step(layer, *graph))


def torch_step(name: str, x: np.ndarray, edges: np.ndarray, sparse: bool) -> Callable[[], Any]:
    warnings.simplefilter("ignore")
    import torch
    import torch_geometric

    sizes = (FEATURES // HEADS, HEADS) if name == "GATConv" else (FEATURES,)
    options = {"cached": True} if name == "GCNConv" else {}
    layer = getattr(torch_geometric.nn, name)(FEATURES, *sizes, **options)
    nodes, graph = torch.tensor(x, requires_grad=True), torch.tensor(edges)
    if sparse:
        graph = torch_geometric.utils.to_torch_csr_tensor(graph.flip(0), size=len(x))
    inputs = [nodes, *layer.parameters()]
    return lambda: torch.autograd.grad((layer(nodes, graph) ** 2).mean(), inputs)


def measure(contender: str, name: str, count: int, clock: str) -> dict[str, float]:
    """Seconds a step, and the MiB that steps add to the process, compilation included."""
    rng, nodes = np.random.default_rng(0), count // DEGREE
    graph = rng.standard_normal((nodes, FEATURES), np.float32), rng.integers(0, nodes, (2, count))
    if contender == "ferrax":
        step = ferrax_step(name, *graph)
    else:
        step = torch_step(name, *graph, sparse=contender == "sparse")
    before, now, seconds = psutil.Process().memory_info().rss, getattr(time, clock), []
    for _ in range(4):
        start = now()
        step()
        seconds.append(now() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": statistics.median(seconds[1:]), "mib": (peak - before) / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    parser.add_argument("--only", choices=["ferrax", "edges", "sparse"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(args.only, args.layers[0], args.edges, args.clock)))
        return
    from harness import hardware, markdown

    def run(contender: str, name: str, count: int) -> dict[str, float]:
        options = [f"--only={contender}", f"--layers={name}", f"--edges={count}"]
        command = [sys.executable, __file__, *options, f"--clock={args.clock}"]
        return json.loads(subprocess.check_output(command))

    def medians(results: Sequence[dict[str, float]]) -> dict[str, float]:
        return {key: statistics.median(each[key] for each in results) for key in results[0]}

    def shown(result: dict[str, float]) -> str:
        return f"{result['seconds'] * 1e3:.0f} ms, {result['mib']:.0f} MiB"

    def ratios(a: dict[str, float], b: dict[str, float]) -> str:
        return ", ".join(f"{a[key] / b[key]:.2f}" for key in a)

    rows = []
    for name in args.layers:
        turns = [(each, name, args.edges) for each in ("ferrax", "edges", "sparse")]
        turns.append(("ferrax", name, 2 * args.edges))
        rounds = [[run(*turn) for turn in turns] for _ in range(args.rounds)]
        ours, *theirs, doubled = map(medians, zip(*rounds, strict=True))
        best = min(theirs, key=lambda result: result["seconds"])
        rows.append([name, *map(shown, [ours, *theirs]), ratios(ours, best), ratios(doubled, ours)])
    print(f"{args.edges:,} edges and {args.edges // DEGREE:,} nodes, with {hardware()}\n")
    header = ["Layer", "Ferrax", "PyG, edge list", "PyG, sparse matrix"]
    print(markdown([*header, "Ferrax / faster PyG", "Ferrax, twice the graph / this one"], rows))


if __name__ == "__main__":
    main()
