"""Position encodings, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, both_passes, normal, quick_jit, wide

from ferrax.ops.positions import rope, sinusoidal_positions


def exact_waves(positions, features, theta=10000):
    """sin and cos of each position times each frequency."""
    with mpmath.workdps(40):
        rates = [mpmath.mpf(theta) ** (mpmath.mpf(-i) / features) for i in range(0, features, 2)]
        return [
            np.array([[float(wave(int(p) * rate)) for rate in rates] for p in positions])
            for wave in (mpmath.sin, mpmath.cos)
        ]


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=3, max_size=3))
def test_sinusoids_are_accurate_at_any_position(positions):
    sin, cos = exact_waves([0, 1, *positions], 15)
    table = wide(jax.jit(sinusoidal_positions, static_argnums=1)(np.int32([0, 1, *positions]), 15))
    assert_close((table[:, 0::2], table[:, 1::2]), (sin, cos[:, :7]))


@pytest.mark.slow
def test_sinusoids_in_halves_with_an_offset_and_narrow_positions():
    table = sinusoidal_positions(
        np.uint8([0, 255]), 4, offset=10**6, theta=50, interleaved=False, dtype=jnp.bfloat16
    )
    assert table.dtype == jnp.bfloat16
    want = np.hstack(exact_waves([10**6, 10**6 + 255], 4, 50))
    assert_close(table, want, dtype=jnp.bfloat16, terms=1 / 16)


@pytest.mark.parametrize(("dtype", "interleaved"), [(np.float32, False), (jnp.bfloat16, True)])
def test_rope_multiplies_by_a_complex_phase(dtype, interleaved):
    g, x = (normal(3, 2, 8, seed=seed, dtype=dtype) for seed in (0, 1))
    positions = np.int32([0, 257, 2**30 + 1])
    sin, cos = exact_waves(positions + 2, 8)
    phase = (cos + 1j * sin)[:, None]
    real = np.s_[..., 0::2] if interleaved else np.s_[..., :4]
    imaginary = np.s_[..., 1::2] if interleaved else np.s_[..., 4:]
    got = quick_jit(both_passes(rope, positions=positions, offset=2, interleaved=interleaved))(g, x)
    for ours, source, turn in zip(got, wide((x, g)), (phase, phase.conj()), strict=True):
        want = (source[real] + 1j * source[imaginary]) * turn
        assert ours.dtype == dtype
        terms = 1 if dtype == np.float32 else 1 / 16  # half precision rounds once
        assert_close(
            (ours[real], ours[imaginary]), (want.real, want.imag), dtype=dtype, terms=terms
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rope(np.ones((3, 4))), "add its axis"),
        (lambda: rope(np.ones((3, 1, 5))), "even number, not 5"),
        (lambda: rope(np.ones((3, 1, 4)), np.arange(4)), "one entry a token"),
        (lambda: rope(np.ones((3, 1, 4)), offset=np.arange(3)), "one integer"),
        (lambda: rope(np.ones((3, 1, 4)), theta=0), "positive"),
        (lambda: sinusoidal_positions(np.ones(3), 4), "must be integer"),
        (lambda: sinusoidal_positions(np.arange(3), 0), "at least 1"),
    ],
)
def test_mistakes_with_positions_are_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
