"""The step of `fit`, compiled for eight H100s and not run."""

import jax
import pytest
from training import sharded_step

LAYOUTS = {"fully sharded": (8, 1), "tensor and fully sharded": (4, 2)}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_device_holds_an_eighth_of_the_state(name):
    sizes = {"width": 256, "depth": 1, "length": 128, "vocabulary": 1024}
    with jax.default_matmul_precision("default"):
        whole, memory = sharded_step(*LAYOUTS[name], **sizes)
    # Biases and norms, which are under 1% of the state, may be split over the data axis alone.
    assert whole / 8 <= memory.alias_size_in_bytes <= whole / 8 + whole / 100
    assert memory.argument_size_in_bytes - memory.alias_size_in_bytes < whole / 1000
