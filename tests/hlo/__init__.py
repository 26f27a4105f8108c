"""Runs the HLO that XLA has optimized for a GPU, on the CPU with NumPy.

This shows what XLA's GPU passes do to a program: its simplifications, fusions, layouts, removed
roundings and library calls. It cannot show what happens after them:

- Each instruction rounds once, to its own dtype. A GPU's `exp` or division is off by an ULP or two
  more, and LLVM may fuse a product into a sum.
- Products are in full float32, as with TF32 turned off.
- cuBLAS and cuDNN are replaced by what they are documented to compute.

What it does not know raises `NotImplementedError`, be that an instruction, an attribute or a value.
"""

from hlo.compiling import Program, compiled_for

__all__ = ["Program", "compiled_for"]
