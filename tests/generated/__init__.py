"""Seeded programs, on which `fx.value_and_grad` is compared with JAX in float64.

`programs.generate(seed)` writes a program as source text. It composes the idioms of `attention`,
`layers`, `losses` and `elementwise`, some of them mutated, within the constructs of `structure`.
`running` runs the text in several dtypes, and `oracle.judge(program)` compares the results.

With `tests` on the path, `python -m generated --help` shows how to run many seeds, or print one.
"""
