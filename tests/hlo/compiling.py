"""Asking XLA for the program that it would run on a GPU."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxlib import _hlo

import ferrax as fx
from hlo.interpreter import Interpreter


@dataclasses.dataclass
class Program:
    """Call it as the function that it was compiled from.

    Attributes:
        text: The optimized HLO.
        results: The structure of the function's results.
        library_calls: The custom calls that the last call has executed, as `Instruction`s.
    """

    text: str
    results: Any
    library_calls: list = dataclasses.field(default_factory=list)

    def __call__(self, *args):
        interpreter = Interpreter(self.text)
        with np.errstate(all="ignore"):
            found = interpreter.run_entry(list(map(np.asarray, jax.tree.leaves(args))))
        self.library_calls = interpreter.library_calls
        return self.results.unflatten(found if isinstance(found, tuple) else [found])

    def edited(self, old, new):
        """The program with each `old` in its text replaced."""
        assert old in self.text
        return Program(self.text.replace(old, new), self.results)


def compiled_for(gpu, fn, *args):
    """`fn` as XLA compiles it for `fx.target(gpu)`, for arguments of the types of `args`."""
    with fx.target(gpu) as target:
        device = jax.sharding.SingleDeviceSharding(target.devices()[0])
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), args
        )
        compiled = jax.jit(fn, keep_unused=True).lower(*types).compile()
    (module,) = compiled.runtime_executable().hlo_modules()
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True  # `as_text` leaves their values out
    options.print_metadata = options.print_operand_shape = False
    return Program(module.to_string(options), compiled.out_tree)
