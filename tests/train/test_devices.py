"""Several devices and processes match one device, batch norm and a short last batch included."""

import json
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from support import assert_close
from train import job
from train.job import X, Y, build, run

import ferrax as fx

CPUS = jax.devices("cpu")


def same(got, want):
    """Nine steps, each with sums over 16 rows."""
    assert_close(np.concatenate(got), np.concatenate(want), terms=16)


@pytest.fixture(scope="module")
def alone():
    return run(build())


@pytest.mark.slow
def test_four_devices_with_split_state_and_a_restore_onto_two(alone, tmp_path):
    model = build()
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto), devices=CPUS)
    run(model, mesh=mesh, shard_state=True, epochs=2, checkpoint_dir=tmp_path, validation=(X, Y))
    assert {s.data.shape for s in model.layers[0].kernel[...].addressable_shards} == {(2, 8)}
    two = jax.make_mesh((2,), ("data",), devices=CPUS[:2])
    got = run(model := build(), mesh=two, checkpoint_dir=tmp_path)
    del got[1]  # the validation loss
    same(got, alone)
    assert_close(fx.predict(model, X, batch_size=40, mesh=two), fx.predict(model, X), terms=8)


def test_rows_are_spread_unless_they_do_not_divide():
    mesh = jax.make_mesh((4,), ("data",), devices=CPUS)
    for rows, each in [(8, 2), (7, 7)]:
        x, _ = fx.train.shard_batch((X[:rows], Y[:rows]), mesh)
        assert [len(s.data) for s in x.addressable_shards] == [each] * 4


@pytest.mark.slow
def test_embeddings_under_an_explicit_mesh_that_is_set():
    def embed():
        return nnx.Embed(2, 2, rngs=nnx.Rngs(0))

    want = run(embed(), (Y, Y))
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=CPUS)
    with jax.set_mesh(mesh):
        same(run(model := embed(), (Y, Y), mesh=mesh), want)
        assert (model.embedding[...] + 1).sharding.mesh == mesh


@pytest.mark.slow
def test_two_processes(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    folder, results = tmp_path / "run", [tmp_path / f"{i}.json" for i in (0, 1)]
    options = {"address": address, "checkpoint_dir": str(folder), "shard_state": True}
    each = [options | {"process": i, "result": str(path)} for i, path in enumerate(results)]
    processes = [subprocess.Popen([sys.executable, job.__file__, json.dumps(o)]) for o in each]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    whole = [(X[:32], Y[:32]), (X[32:42], Y[32:42])]
    streamed = run(nnx.Linear(8, 2, rngs=nnx.Rngs(0)), whole)
    for result in results:
        resumed, own, tensor = json.loads(result.read_text())
        same(resumed, alone)
        same(own, streamed)
        same(tensor, streamed)
    with pytest.warns(UserWarning, match="Nothing was trained"):
        same(run(build(), checkpoint_dir=folder), alone)
