"""`fx.explain` shows repeated layers once."""

import html
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import ferrax as fx

X, KEY = np.ones((2, 4), np.float32), jax.random.key(0)  # a product with 4 outputs has 64 FLOPs


def rows(report):
    """The cells of the HTML table by module, whose names the printed table has too."""
    found = re.findall(r"<tr>(<td.*?)</tr>", report._repr_html_())
    cells = [[html.unescape(c) for c in re.findall(r"<td.*?>(.*?)</td>", row)] for row in found]
    assert all(name in str(report) for name, *_ in cells)
    return {name: rest for name, *rest in cells}


def boxes(report):
    """The title and the count of each box in the drawing."""
    return re.findall(r"<g .*?<text.*?>(.*?)</text>.*?>([^<>]*)</text></g>", report._repr_html_())


def linear(inputs=4, outputs=4):
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=nnx.Rngs(0))


def stack(build):
    return nnx.eval_shape(lambda: nnx.Sequential(*build()))


def test_the_first_layer_needs_one_product_less():
    model = stack(lambda: [linear() for _ in range(5)])
    report = fx.explain(fx.value_and_grad(lambda m, x: m(x).sum()), model, X)
    assert rows(report) == {
        "layers.0: Linear": ["dot_general", "", "", str(2 * 64)],
        "layers.1-4: Linear": ["dot_general", "4", f"{4 * X.nbytes} B", str(4 * 3 * 64)],
        "(outside modules)": ["reduce_sum", "", "", "8"],
    }
    assert report.flops == 2 * 64 + 4 * 3 * 64 + 8
    assert {step.module for step in report.steps} == {None, *(f"layers.{i}" for i in range(5))}
    assert "the ops of one, and the bytes and FLOPs of all" in str(report)
    assert ("backward: layers.1-4: Linear", "4 times") in boxes(report)
    assert f"saves 4 x {X.nbytes} B" in report._repr_html_()


def test_another_width_or_class_ends_a_run():
    class Other(nnx.Linear):
        pass

    def build():
        other = Other(4, 4, use_bias=False, rngs=nnx.Rngs(0))
        return [linear(), linear(), other, linear(), linear(4, 8), linear(8, 8), linear(8, 8)]

    assert {name: row[-1] for name, row in rows(fx.explain(stack(build), X)).items()} == {
        "layers.0-1: Linear": "128",
        "layers.2: Other": "64",
        "layers.3: Linear": "64",
        "layers.4: Linear": "128",
        "layers.5-6: Linear": "512",
    }


def test_a_table_without_repeats_has_no_count():
    assert rows(fx.explain(stack(lambda: [linear()]), X)) == {
        "layers.0: Linear": ["dot_general", "", "64"]
    }


def test_functions_between_layers():
    report = fx.explain(stack(lambda: [f for _ in range(6) for f in (linear(), jnp.sin)]), X)
    assert rows(report) == {
        "layers.0,2,...,10: Linear": ["dot_general", "6", "", str(6 * 64)],
        "(model): Sequential": ["sin x6", "", "", str(6 * 8)],
    }
    assert boxes(report) == [(name, "6 times") for name in rows(report)]


@pytest.mark.slow
def test_alternating_linen_layers():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            for _ in range(3):
                x = linen.RMSNorm()(linen.Dense(4, use_bias=False)(x))
            return linen.Dense(4, use_bias=False)(x)

    report = fx.explain(Net().apply, jax.eval_shape(Net().init, KEY, X), X)
    assert boxes(report) == [("Dense_0-3: Dense", "4 times"), ("RMSNorm_0-2: RMSNorm", "3 times")]
    assert rows(report)["Dense_0-3: Dense"] == ["dot_general", "4", "", str(4 * 64)]


@pytest.mark.slow
def test_equinox_blocks_fold_inside_and_out():
    def block(activation):
        return eqx.nn.MLP(4, 4, 4, 1, activation, use_bias=False, use_final_bias=False, key=KEY)

    model = eqx.nn.Sequential([eqx.nn.Lambda(block(f)) for f in (jnp.sin, jnp.sin, jnp.cos)])
    assert rows(fx.explain(eqx.filter_vmap(model), X)) == {
        "layers.0-1.fn.layers.0-1: Linear": ["dot_general", "4", "", str(4 * 64)],
        "layers.0-1.fn: MLP": ["sin", "2", "", "16"],
        "layers.2.fn.layers.0-1: Linear": ["dot_general", "2", "", str(2 * 64)],
        "layers.2.fn: MLP": ["cos", "", "", "8"],
    }


@pytest.mark.slow
def test_a_deep_transformer_is_short_and_drawn():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = x + linen.MultiHeadAttention(2, name="attention")(linen.LayerNorm()(x))
            return x + linen.Dense(4)(jnp.sin(x))

    class Transformer(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Dense(4)(x)
            for _ in range(24):
                x = Block()(x)
            return x.sum()

    model = Transformer()
    report = fx.explain(jax.value_and_grad(model.apply), jax.eval_shape(model.init, KEY, X), X)
    layers = [row[1] for name, row in rows(report).items() if name.startswith("Block")]
    assert layers == ["24"] * 8
    assert ("Block_0-23.attention: MultiHeadAttention", "24 times") in boxes(report)
    assert len(boxes(report)) < 30


def test_folded_names_stay_text():
    class Named(nnx.Module):
        def __init__(self):
            self.parts = nnx.Dict({f"<img>[bold]\x1b{i}": linear() for i in range(2)})

        def __call__(self, x):
            return [part(x) for part in self.parts.values()]

    report = fx.explain(nnx.eval_shape(Named), X)
    assert list(rows(report)) == ["parts.<img>[bold]\\x1b0-1: Linear"]
    assert "<img" not in report._repr_html_()
