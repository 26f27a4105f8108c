"""Running the computations of a module, one instruction after another."""

import functools

import numpy as np

from hlo import cublas, cudnn_attention, cudnn_convolution, elementwise, movement, sums
from hlo.parsing import literal, parse
from hlo.strictness import call, choose, require_empty, without

_LIBRARY = cublas.CALLS | cudnn_attention.CALLS | cudnn_convolution.CALLS
# These say where, when and in which kernel an instruction runs, and not what it computes.
_SCHEDULING = ("sharding", "frontend_attributes", "control-predecessors")
_LAUNCH = ("operation_queue_id", "force_earliest_schedule", "reification_cost", "device_type")
_BUFFERS = ("api_version", "operand_layout_constraints", "output_to_operand_aliasing")
_FUSION_KINDS = dict.fromkeys(("kLoop", "kInput", "kCustom"))
_COMPUTATIONS = ("calls", "to_apply", "condition", "body", "branch_computations")


def _fusion(shape, *operands, kind, calls):
    choose(_FUSION_KINDS, kind, "kind of fusion")
    return calls(*operands)


def _fusion_start(shapes, *operands, kind, calls):
    return operands, _fusion(shapes[1], *operands, kind=kind, calls=calls), _unwritten(shapes[2])


def _while(shape, state, *, condition, body):
    while condition(state):
        state = body(state)
    return state


def _conditional(shape, index, *operands, branch_computations):
    chosen = int(index) if 0 <= index < len(operands) else -1
    return branch_computations[chosen](operands[chosen])


def _unwritten(shape):
    """Memory with every bit set, which is NaN in each float dtype, so that reading it shows."""
    return np.broadcast_to(
        np.full(shape.dtype.itemsize, 255, np.uint8).view(shape.dtype)[0], shape.sizes
    )


_INSTRUCTIONS = {
    **elementwise.INSTRUCTIONS,
    **movement.INSTRUCTIONS,
    **sums.INSTRUCTIONS,
    "call": lambda shape, *operands, to_apply: to_apply(*operands),
    "conditional": _conditional,
    "fusion": _fusion,
    "fusion-start": _fusion_start,
    "fusion-done": lambda shape, started: started[1],
    "while": _while,
}


class Interpreter:
    """Runs a module, and lists in `library_calls` those of cuBLAS and cuDNN that it executes."""

    def __init__(self, text):
        self._computations, self._entry = parse(text)
        self.library_calls = []

    def run_entry(self, arguments):
        return self._run(self._entry, False, *arguments)

    def _run(self, name, on_arrays, *arguments):
        """With `on_arrays`, a computation of scalars is applied to each element of arrays."""
        computation, values = self._computations[name], {}
        for instruction in computation.instructions.values():
            operands = [values[operand] for operand in instruction.operands]
            try:
                result = self._execute(instruction, operands, computation, arguments)
                values[instruction.name] = _typed(result, instruction.shape, on_arrays)
            except Exception as error:
                error.add_note(f"In %{instruction.name}, a {instruction.opcode} of %{name}.")
                raise
        return values[computation.root]

    def _execute(self, instruction, operands, computation, arguments):
        shape, opcode = instruction.shape, instruction.opcode
        attributes = without(instruction.attributes, hints=_SCHEDULING)
        if opcode == "custom-call":
            return self._custom_call(instruction, operands, attributes)
        attributes.pop("backend_config", None)  # of XLA's own kernels, it has only their tiling
        if opcode in ("parameter", "constant", "bitcast"):
            require_empty(attributes)
        if opcode == "parameter":
            return arguments[int(instruction.inside)]
        if opcode == "constant":
            return literal(instruction.inside, shape)
        if opcode == "bitcast":
            source = computation.instructions[instruction.operands[0]].shape
            return movement.bitcast(shape, *operands, source)
        for key in attributes.keys() & _COMPUTATIONS:
            attributes[key] = self._functions(
                attributes[key], key == "to_apply" and opcode != "call"
            )
        return call(choose(_INSTRUCTIONS, opcode, "instruction"), shape, *operands, **attributes)

    def _functions(self, text, on_arrays):
        """The function for `%name`, or a list of them for `{%first, %second}`."""
        if text.startswith("{"):
            return [self._functions(name, on_arrays) for name in text[1:-1].split(", ")]
        return functools.partial(self._run, text.removeprefix("%"), on_arrays)

    def _custom_call(self, instruction, operands, attributes):
        target = attributes.pop("custom_call_target")
        attributes |= without(attributes.pop("backend_config", {}), hints=_LAUNCH)
        attributes = without(attributes, hints=_BUFFERS)
        if target == "AllocateBuffer":
            require_empty(attributes)
            return _unwritten(instruction.shape)
        stand_in = choose(_LIBRARY, target, "custom call")
        *shapes, workspace = instruction.shape
        self.library_calls.append(instruction)
        return *call(stand_in, shapes, *operands, **attributes), _unwritten(workspace)


def _typed(value, shape, on_arrays):
    """`value` rounded to the dtype that the instruction declares, and checked against its sizes."""
    if isinstance(shape, tuple):
        return tuple(_typed(*pair, on_arrays) for pair in zip(value, shape, strict=True))
    value = np.asarray(value).astype(shape.dtype, copy=False)
    if value.shape != shape.sizes and not on_arrays:
        raise ValueError(f"The result has the shape {value.shape}, and should have {shape.sizes}.")
    return value
