"""The kernels of a program compiled for a GPU: their bytes, their FLOPs and a modelled time.

Each kernel takes a fixed time to launch, and then as long as its bytes or its FLOPs need at a
fixed share of the GPU's peak rate. The model knows nothing of caches, autotuning or the host.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from ferrax.graph.inspect._hlo import Instruction, entry_computation
from ferrax.graph.inspect._target import Gpu

# Assumed, not measured: what large kernels typically reach.
_LAUNCH_SECONDS = 2e-6
_BANDWIDTH_SHARE = 0.835
_FLOP_SHARES = {"product": 0.657, "convolution": 0.405, "attention": 0.354}

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}
_NO_KERNEL = {
    *("after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"),
    *("partition-id", "replica-id"),
}
_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # which operand holds the new values


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel of a compiled program. Its figures are totals over its `launches`.

    Attributes:
        kind: `"product"`, `"convolution"`, `"attention"` (cuDNN's) or `"other"`.
        flops: Of its products, convolutions and attention, by the dtype of their operands.
    """

    name: str
    kind: str
    launches: int
    moved_bytes: int
    flops: Mapping[str, int]
    modelled_seconds: float


def kernels_of(text: str, gpu: Gpu) -> list[Kernel]:
    """A loop of unknown length counts once, and a conditional as its first branch."""
    kernels = []
    for instruction, launches in _launched(entry_computation(text), 1):
        work = list(_arithmetic(instruction))
        flops: collections.Counter[str] = collections.Counter()
        busy = 0.0
        for kind, dtype, count in work:
            flops[_DTYPES.get(dtype, dtype)] += launches * count
            peak = gpu.single_rate if dtype in ("f32", "f64") else gpu.half_rate
            busy += count / (peak * _FLOP_SHARES[kind])
        moved = _moved_bytes(instruction)
        seconds = _LAUNCH_SECONDS + max(busy, moved / (gpu.bandwidth * _BANDWIDTH_SHARE))
        kind = work[0][0] if work else "other"
        kernels.append(
            Kernel(
                instruction.name, kind, launches, launches * moved, dict(flops), launches * seconds
            )
        )
    return kernels


def _launched(computation: Sequence[Instruction], times: int) -> Iterator[tuple[Instruction, int]]:
    for each in computation:
        if each.opcode == "while":
            steps = int(each.find(r'known_trip_count":\{"n":"(\d+)') or 1)
            yield from _launched(each.called["body"], times * steps)
        elif each.opcode in ("call", "conditional", "async-start"):
            yield from _launched(next(iter(each.called.values())), times)
        elif each.opcode not in _NO_KERNEL and not each.opcode.endswith("-done"):
            yield each, times


def _moved_bytes(instruction: Instruction) -> int:
    if not instruction.opcode.startswith("fusion"):
        return instruction.bytes + sum(operand.bytes for operand in instruction.operands)
    body = instruction.called["calls"]
    return sum(_read(each) for each in body if each.opcode == "parameter") + _written(body[-1])


def _read(value: Instruction) -> int:
    """A slice reads only what it returns, and an update in place does not read its buffer."""

    def by(user: Instruction) -> int:
        if user.opcode == "bitcast":
            return _read(user)
        if value in user.operands[1:]:
            return value.bytes
        return (
            user.bytes if user.opcode in _SLICES else 0 if user.opcode in _UPDATES else value.bytes
        )

    return min(sum(map(by, value.users)), value.bytes) if value.users else value.bytes


def _written(value: Instruction) -> int:
    if value.opcode in ("tuple", "bitcast"):
        return sum(map(_written, value.operands))
    return value.operands[_UPDATES[value.opcode]].bytes if value.opcode in _UPDATES else value.bytes


def _arithmetic(instruction: Instruction) -> Iterator[tuple[str, str, int]]:
    """The kind, the operands' dtype and the FLOPs of each contraction in a kernel."""
    if instruction.opcode.startswith("fusion"):
        for each in instruction.called["calls"]:
            yield from _arithmetic(each)
        return
    library = instruction.find(r'custom_call_target="([^"]*)') or ""
    if len(instruction.operands) < 2 or not all(x.shapes for x in instruction.operands[:2]):
        return
    result, (first, second) = instruction.shapes[0], (x.shapes[0] for x in instruction.operands[:2])
    if instruction.opcode == "dot" or library.startswith("__cublas"):
        axes = instruction.find(r'lhs_contracting_dim\w*"?[=:]\s*[{[]([^]}]*)') or ""
        depth = math.prod(first.sizes[int(axis)] for axis in re.findall(r"\d+", axes))
        yield "product", first.dtype, 2 * result.size * depth
    elif instruction.opcode == "convolution" or library.startswith("__cudnn$conv"):
        output, kernel = result, second
        if "BackwardInput" in library:
            output = first
        elif "BackwardFilter" in library:
            output, kernel = second, result
        features = output.sizes[(instruction.find(r"dim_labels=\S+->(\w+)") or "f").index("f")]
        yield "convolution", first.dtype, 2 * output.size * kernel.size // max(features, 1)
    elif library.startswith("__cudnn$fmha"):
        products, keys = 5 if "Backward" in library else 2, second.sizes[1]
        if "CAUSAL" in instruction.attributes:
            window = int(instruction.find(r'sliding_window_length":"?(\d+)') or 0)
            keys = min(keys // 2, window or keys)
        yield "attention", first.dtype, 2 * products * first.size * keys
