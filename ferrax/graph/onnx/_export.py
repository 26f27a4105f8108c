"""`export_onnx`. Nothing here imports the optional packages until it is called."""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ferrax._util.files import PathLike, replacing
from ferrax._util.nodes import dotted
from ferrax.graph._inference import for_inference
from ferrax.graph.ir.jaxprs import equations
from ferrax.rules.contexts import needs_the_body
from ferrax.rules.selection import PORTABLE, selecting

_NEEDS_A_FIXED_BATCH = (
    "The model works for the example, but cannot be traced for any batch size. Use x.shape[0] for "
    "len(x), and do not branch on it, or pass symbolic_batch=False."
)


def export_onnx(
    model: Callable[..., Any],
    /,
    *args: Any,
    path: PathLike = "model.onnx",
    symbolic_batch: bool = True,
    metadata: Mapping[str, str] | None = None,
    **kwargs: Any,
) -> None:
    """Write `model(*args, **kwargs)` as an ONNX file that takes any batch size.

    First the file is run under onnxruntime, on the example and on a batch of another size. If it
    differs from the model by more than rounding, or if the model has an operation with no
    translation, an error says so and nothing is written. It needs `pip install 'ferrax[onnx]'`.

    The file's inputs have the example's dtypes. They are named `input`, or `input_0`, `input_1` and
    so on, or by their keywords, and the outputs are `output` or `output_0` and so on.

    Args:
        model: A module or a module's method, which is exported in `eval()` mode and is not changed,
            or a function.
        *args: An example: arrays, or tuples and dicts of them. Keywords other than those below are
            passed on too. Anything but an array is fixed at its value.
        path: The file to write or replace, whole or not at all. It holds the weights, up to 2 GiB.
        symbolic_batch: Let the first axis of every array have any one size. Other axes are fixed.
        metadata: Text to keep in the file.

    An array in a dict has its key in its name, as in `input_x`. A module that a function only calls
    is exported in the mode that it is in, so call its `eval()` first.

    The file's products have no `precision`, so the model is run with the highest, and on the CPU.
    Each output must match the model's to within 256 roundings of its largest element, plus 32 times
    the change that one rounding of every weight and input makes. The file can differ from the model
    at extreme inputs:

    - `ops.norm`, `var`, `std` and `prod` are exported as their plain formulas, which overflow
      sooner than the ops do.
    - `erfc` becomes 1 - erf, which rounds to 0 from about 4 on. JAX's `ndtr`, `log_ndtr` and exact
      `gelu` call it.
    - An id out of range gives NaN, as under `jit`.
    - onnxruntime may skip a NaN in `max`, `min`, `argmax` or a max pool and return a number, so
      check the inputs first.
    """
    require_onnx()
    from ferrax.graph.onnx._comparison import compare

    if any(isinstance(x, str | os.PathLike) for x in args):
        raise TypeError("Pass the file's name by keyword: export_onnx(model, x, path=...).")
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise TypeError("metadata holds only text. Convert its keys and values with str().")
    call, state = for_inference(model)
    leaves, structure = jax.tree.flatten_with_path((args, kwargs))
    places = [i for i, (_, x) in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)]
    if not places:
        raise TypeError("export_onnx needs an example input that is a NumPy or JAX array.")
    arrays = [np.asarray(leaves[i][1]) for i in places]
    # A path starts with the choice of args or kwargs, and a single positional one needs no number.
    names = [
        _name("", keys[1:]) if keys[0].idx else _name("input", keys[1 + (len(args) == 1) :])
        for keys in (leaves[i][0] for i in places)
    ]

    def forward(state: Any, arrays: Sequence[Any]) -> Any:
        given = dict(zip(places, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(
            structure, [given.get(i, x) for i, (_, x) in enumerate(leaves)]
        )
        return call(state, *args, **kwargs)

    batches = [arrays, _another_batch(arrays)] if symbolic_batch else [arrays]
    proto = _translate(forward, state, dict(zip(names, arrays, strict=True)), symbolic_batch)
    for key, value in (metadata or {}).items():
        proto.metadata_props.add(key=key, value=value)
    file = proto.SerializeToString()
    del proto
    compare(file, forward, state, batches)
    with replacing(path) as draft:
        draft.write_bytes(file)


def require_onnx() -> None:
    for package in ("onnx", "onnxruntime"):
        if not importlib.util.find_spec(package):
            raise ImportError(f"An ONNX export needs {package}. Run: pip install 'ferrax[onnx]'")


def _name(prefix: str, keys: Sequence[Any]) -> str:
    return "_".join(filter(None, [prefix, *(dotted([key]) for key in keys)]))


def _another_batch(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    sizes = {len(x) for x in arrays if x.ndim}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "For any batch size, the example's arrays must share a first axis that is not empty, "
            f"but their shapes are {[x.shape for x in arrays]}. Add a batch axis, or pass "
            "symbolic_batch=False to fix every size."
        )
    rows = [0, 0] if sizes == {1} else [-1]
    return [x[rows] if x.ndim else x for x in arrays]


def _reads_bits(jaxpr: Any) -> bool:
    """Ops such as `norm` keep their range by reading exponents, which ONNX cannot do."""
    return any(e.primitive.name == "bitcast_convert_type" for e in equations(jaxpr))


def _translate(
    forward: Callable[..., Any], state: Any, example: dict[str, np.ndarray], symbolic_batch: bool
) -> Any:
    from ferrax.graph.onnx._builder import BATCH, Builder, Value, element_type
    from ferrax.graph.onnx._translator import Translator

    builder, (batch,) = Builder(), jax.export.symbolic_shape(BATCH)
    inputs, arguments = [], []
    for name, x in example.items():
        shape = (batch, *x.shape[1:]) if symbolic_batch and x.ndim else x.shape
        inputs.append(Value(name, shape, x.dtype))
        if symbolic_batch and x.ndim and not builder.batch:
            builder.batch = builder.op("Shape", name, end=1)
        if (dtype := jax.dtypes.canonicalize_dtype(x.dtype)) != x.dtype:
            name = builder.op("Cast", name, to=element_type(dtype))
        arguments.append(Value(name, shape, dtype))

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
    with selecting(name=PORTABLE), needs_the_body(_reads_bits):
        try:
            traced, result = jax.make_jaxpr(forward, return_shape=True)(state, types)
        except Exception as error:
            jax.eval_shape(forward, state, list(example.values()))  # the model's own error, if any
            raise ValueError(_NEEDS_A_FIXED_BATCH) from error
    translator = Translator(builder)
    weights = [translator.constant(x, dotted(k[1:])) for k, x in jax.tree.leaves_with_path(state)]
    try:
        outputs = translator.translate(traced, *weights, *arguments)
    except jax.errors.InconclusiveDimensionOperation as error:
        raise ValueError(_NEEDS_A_FIXED_BATCH) from error
    except NotImplementedError as error:
        raise NotImplementedError(
            f"There is no ONNX translation for {error}{translator.whereabouts()}. "
            "Nothing was written. ferrax.export takes any JAX code."
        ) from None
    names = [_name("output", keys) for keys, _ in jax.tree.leaves_with_path(result)]
    return builder.model(builder.graph(inputs, outputs, names))
