"""One epoch of `ferrax finetune` on a CPU, against a tuned PEFT loop and TRL's trainers.

Each contender is a whole process, which reads the chats, loads the model in float32, trains
adapters of rank 8, scores the held-out tenth and saves. Memory is its peak resident size. A
compilation cache starts empty, unless the contender's name says that it is warm.

By default Ferrax runs against the peer that was fastest in `--pilot`, which runs each peer for
three small updates and estimates its epoch from that. The script exits 1 if a target is missed.
`epochs_on_gpu.py` models the same epochs on GPUs.
"""

import argparse
import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import epoch_data
import numpy as np
from epoch_data import Files
from harness import hardware, markdown

# With these glibc keeps freed memory, so a step's temporaries are not mapped afresh.
TUNABLES = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000:glibc.malloc.arena_max=1"
Result = dict[str, Any]


class Contender(NamedTuple):
    """A library and its settings.

    Attributes:
        tokens: In a peer's micro-batch.
        options: Of `epoch_peers.py`.
        keeps_memory: It is started with `TUNABLES`.
        is_warm: An earlier run has filled its compilation cache.
    """

    library: str
    tokens: int = 0
    options: tuple[str, ...] = ()
    keeps_memory: bool = True
    is_warm: bool = False


CONTENDERS = {
    "ferrax": Contender("ferrax", keeps_memory=False),
    "ferrax-warm": Contender("ferrax", keeps_memory=False, is_warm=True),
    **{f"peft-{n}": Contender("peft", n) for n in (256, 512, 1024)},
    "peft-512-untuned-malloc": Contender("peft", 512, keeps_memory=False),
    "peft-1024-compiled": Contender("peft", 1024, ("--compile",)),
    "peft-1024-compiled-warm": Contender("peft", 1024, ("--compile",), is_warm=True),
    **{f"trl-{n}": Contender("trl", n) for n in (320, 1024)},
    "trl-512-packed": Contender("trl", 512, ("--packing",)),
    "trl-1024-compiled": Contender("trl", 1024, ("--compile",)),
    "trl-1024-compiled-warm": Contender("trl", 1024, ("--compile",), is_warm=True),
}
FASTEST = dict.fromkeys(epoch_data.TITLES, "peft-1024-compiled-warm") | {"pairs": "trl-320"}
TARGETS = {"system": 2.0, "plain": 1.25, "pairs": 1.6}
PILOT_UPDATES, PILOT_CHATS = 3, 6  # the chats of each update, and those held out


class Race:
    """The runs on one file."""

    def __init__(self, args: argparse.Namespace, kind: str, folder: Path, tokenizer: Any) -> None:
        self.model, self.kind, self.folder, self.tokenizer = args.model, kind, folder, tokenizer
        self.files = epoch_data.write(folder, kind, args.chats, args.mean, tokenizer)
        self.sample = self._sample()
        # The peers follow Ferrax's run. Without one, they take its defaults for a small model.
        self.job: Result = {"updates": 32, "learning_rate": 1e-4 if kind == "pairs" else 1e-3}

    def sizes(self, path: Path) -> list[int]:
        return [epoch_data.size(epoch_data.chats(x, self.tokenizer)) for x in epoch_data.read(path)]

    def _sample(self) -> Files:
        """The records nearest the mean length. Sorted, a whole file has as little padding."""
        records, sizes = epoch_data.read(self.files.training), self.sizes(self.files.training)
        nearest = [records[i] for i in np.argsort(np.abs(sizes - np.mean(sizes)), kind="stable")]
        each = PILOT_CHATS // (2 if self.kind == "pairs" else 1)
        training = nearest[: each * PILOT_UPDATES]
        return Files.write(self.folder / f"{self.kind}-pilot", training, training[:each])

    def run(self, contender: Contender, files: Files) -> Result:
        cold = contender._replace(is_warm=False)
        name = next(name for name, x in CONTENDERS.items() if x == cold)
        # A peer compiles for any shape, so any few chats warm its cache. Ferrax needs the same run.
        is_ours = contender.library == "ferrax"
        cache = self.folder / f"{name}-{self.kind if is_ours else 'any'}-cache"
        if not contender.is_warm:
            shutil.rmtree(cache, ignore_errors=True)
        elif not cache.exists():
            self.run(cold, files if is_ours else self.sample)
        cache.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryDirectory() as out:
            return measure(self._command(contender, files, out), environment(contender, cache))

    def _command(self, contender: Contender, files: Files, out: str) -> list[Any]:
        if contender.library == "ferrax":
            return [
                *("-m", "ferrax", "finetune", self.model, files.training, "--out", out),
                *("--validation", files.held_out, "--epochs", 1, "--rank", 8, "--json"),
            ]
        updates = PILOT_UPDATES if files == self.sample else self.job["updates"]
        return [
            *(Path(__file__).with_name("epoch_peers.py"), contender.library, self.model, *files),
            *(out, "--tokens", contender.tokens, *contender.options),
            *("--updates", updates, "--rate", self.job["learning_rate"]),
        ]


def environment(contender: Contender, cache: Path) -> dict[str, str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    caches = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
    unset = ("GLIBC_TUNABLES", "JAX_COMPILATION_CACHE_DIR")  # the command has a cache of its own
    variables = {name: x for name, x in os.environ.items() if name not in unset}
    variables |= dict.fromkeys(caches, str(cache))
    variables |= {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    return variables | ({"GLIBC_TUNABLES": TUNABLES} if contender.keeps_memory else {})


def measure(arguments: list[Any], variables: dict[str, str]) -> Result:
    """Run Python, and add its seconds and its peak bytes to the JSON that it prints last."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=variables, stdout=output, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{errors.read()}\nFailed: {shlex.join(command)}")
        result = json.loads(output.read().splitlines()[-1])
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return result | {"seconds": seconds, "bytes": peak}


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def epochs(race: Race, names: list[str]) -> bool:
    """Whether Ferrax meets its targets, as far as these contenders tell."""
    header = [epoch_data.TITLES[race.kind], "Seconds", "Peak, GiB", "Updates", "Held-out loss"]
    print(markdown(header, []), flush=True)
    ours, peers = {}, {}
    for name in sorted(names, key=list(CONTENDERS).index):
        result = race.run(CONTENDERS[name], race.files)
        losses = "{held_out_loss_before:.4f} before, {held_out_loss_after:.4f} after"
        figures = f"{result['seconds']:.1f}", f"{result['bytes'] / 2**30:.2f}"
        print_row(name, *figures, str(result["updates"]), losses.format(**result))
        if CONTENDERS[name].library == "ferrax":
            ours[name] = race.job = result
        else:
            peers[name] = result
    print()
    if not (ours and peers):
        return True
    for name, result in peers.items():
        require_same_job(race.job, result, name)
    fastest, target = min(peers, key=lambda x: peers[x]["seconds"]), TARGETS.get(race.kind)
    verdicts = []
    for name, result in ours.items():
        speed = peers[fastest]["seconds"] / result["seconds"]
        memory = result["bytes"] / peers[fastest]["bytes"]
        line = f"{name}: {speed:.2f} times the speed of {fastest}, in {memory:.2f} of its memory."
        if target:
            verdicts.append(speed >= target and memory < 1)
            line += (
                f" The target, {target} times in less, is {'met' if verdicts[-1] else 'MISSED'}."
            )
        print(line, end="\n\n", flush=True)
    return all(verdicts)


def require_same_job(ours: Result, theirs: Result, name: str) -> None:
    """The losses before training are float32 means of the same terms, if tokens and masks agree."""
    tolerances = {"learned_tokens": 0, "trained_parameters": 0, "held_out_loss_before": 1e-4}
    for key, tolerance in tolerances.items():
        if abs(ours[key] - theirs[key]) > tolerance:
            raise SystemExit(f"{name} did another job: {key} is {theirs[key]}, not {ours[key]}.")


def pilots(race: Race, names: list[str]) -> bool:
    """The first update, which may compile, counts as start-up, and the others give the rate."""
    header = [epoch_data.TITLES[race.kind], "Start-up, s", "Trains, tokens/s", "Scores, tokens/s"]
    print(markdown([*header, "Peak, GiB", "Estimated epoch, s"], []), flush=True)
    training, held_out = (sum(race.sizes(path)) for path in race.files)
    scored = 2 * held_out + training * (race.kind == "pairs")
    sampled = sum(race.sizes(race.sample.training))
    for name in names:
        result = race.run(CONTENDERS[name], race.sample)
        if result["updates"] < 2:
            raise SystemExit(
                "A pilot needs two updates. Ask for more --chats, or a greater --mean."
            )
        seconds = np.diff(result["update_ends"]).mean() * result["updates"]
        start = result["seconds"] - seconds - result["scoring_seconds"]
        rates = sampled / seconds, result["scored_tokens"] / result["scoring_seconds"]
        whole = start + training / rates[0] + scored / rates[1]
        figures = (f"{x:.0f}" for x in (start, *rates))
        print_row(name, *figures, f"{result['bytes'] / 2**30:.2f}", f"{whole:.0f}")
    print()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    epoch_data.add_options(parser)
    parser.add_argument("--pilot", action="store_true", help="estimate the peers' epochs")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="the contenders to run")
    args = parser.parse_args()
    if args.pilot and any(CONTENDERS[x].library == "ferrax" for x in args.only or ()):
        parser.error("Pilots are for the peers.")
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    if not Path(args.model).is_dir():
        snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    libraries = ("torch", "transformers", "peft", "trl")
    versions = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in libraries)
    print(f"{hardware()}\n{versions}\n{args.model}\n")
    with tempfile.TemporaryDirectory() as folder:
        races = [Race(args, kind, Path(folder), tokenizer) for kind in args.files]
        rows = [[epoch_data.TITLES[x.kind], *epoch_data.summary(x.files, tokenizer)] for x in races]
        print(markdown(["Data", *epoch_data.SUMMARY], rows), end="\n\n", flush=True)
        verdicts = [
            pilots(race, args.only or peers_for(race.kind))
            if args.pilot
            else epochs(race, args.only or ["ferrax", FASTEST[race.kind]])
            for race in races
        ]
    sys.exit(not all(verdicts))


def peers_for(kind: str) -> list[str]:
    """DPOTrainer cannot pack."""
    peers = {name: x for name, x in CONTENDERS.items() if x.library != "ferrax"}
    return [name for name, x in peers.items() if kind != "pairs" or "--packing" not in x.options]


if __name__ == "__main__":
    main()
