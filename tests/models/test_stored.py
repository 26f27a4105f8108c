"""What Ferrax 0.1 stored of a Llama and a GPT still loads."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from stored_decoders import built, logits, tuned
from support import assert_close

import ferrax as fx

pytestmark = [pytest.mark.slow, pytest.mark.same_on_any_jax]


@pytest.fixture(params=["llama", pytest.param("gpt", marks=pytest.mark.exhaustive)])
def folder(request, tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/decoders-0.1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path / request.param


def test_weights_an_adapter_and_a_run(folder):
    base, adapted = np.load(folder / "logits.npy")
    assert np.abs(base - adapted).max() > 0.01
    model, resumed = built(folder.name, seed=5), built(folder.name, seed=6)
    for x in (model, resumed):
        fx.load(x, folder / "weights.safetensors")
    assert_close(logits(model), base, terms=6)
    model.load_adapter(folder / "adapter")
    assert_close(logits(model), adapted, terms=6)
    with pytest.warns(UserWarning, match="Nothing was trained"):
        tuned(resumed, folder / "run", 1)
    assert_close(logits(resumed), adapted, terms=6)
