"""Graph layers give PyTorch Geometric's outputs and gradients, from its weight files."""

import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from support import assert_close, normal

import ferrax as fx
from ferrax import nn

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it uses parts of PyTorch that are deprecated
    import torch_geometric

# Node 5 only sends, node 6 has no edges, node 2 has a loop, and one edge comes twice.
EDGES = np.array([[0, 1, 2, 2, 3, 3, 4, 5, 5, 1], [1, 0, 2, 0, 4, 4, 0, 3, 0, 2]])
THEIR_NAMES = {"num_heads": "heads", "use_bias": "bias"}


@pytest.mark.parametrize(
    ("name", "options", "weighted"),
    [
        ("GCNConv", {}, False),
        ("GCNConv", {}, True),
        ("GCNConv", {"add_self_loops": False, "use_bias": False}, False),
        ("GCNConv", {"normalize": False}, True),
        ("SAGEConv", {}, False),
        ("SAGEConv", {"aggr": "max", "normalize": True}, False),
        ("SAGEConv", {"aggr": "sum", "root_weight": False}, False),
        ("GATConv", {"num_heads": 3}, False),
        ("GATConv", {"num_heads": 2, "concat": False, "add_self_loops": False}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch_geometric")
def test_outputs_and_gradients(name, options, weighted, tmp_path):
    torch.manual_seed(0)
    their_options = {THEIR_NAMES.get(key, key): value for key, value in options.items()}
    theirs = getattr(torch_geometric.nn, name)(4, 3, **their_options).double()
    for parameter in theirs.parameters():
        parameter.data.copy_(torch.randn(parameter.shape))

    def ours_from(tensors):
        safetensors.torch.save_file({k: x.contiguous() for k, x in tensors}, tmp_path / "file")
        ours = getattr(nn, name)(4, 3, **options, rngs=nnx.Rngs(0))
        fx.load(ours, tmp_path / "file", from_torch=True)
        return ours

    arrays = [normal(7, 4), *[np.exp(normal(10))] * weighted]
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    want = theirs(tensors[0], torch.tensor(EDGES), *tensors[1:])
    g = normal(*want.shape)
    want.backward(torch.tensor(g))

    def loss(layer, arrays):
        y = layer(arrays[0], *EDGES, *arrays[1:])
        return (g * y).sum(), y

    step = fx.compile(fx.grad(loss, (0, 1), has_aux=True))
    (grads, input_grads), y = step(ours_from(theirs.state_dict().items()), arrays)
    assert_close(y, want.detach().numpy(), terms=8)
    assert_close(input_grads, [tensor.grad.numpy() for tensor in tensors], terms=8)
    their_grads = ours_from((key, p.grad) for key, p in theirs.named_parameters())
    assert_close(grads, nnx.state(their_grads, nnx.Param), terms=8)


def test_edge_index_may_stay_a_tensor():
    layer, x = nn.SAGEConv(3, 2, rngs=nnx.Rngs(0)), normal(4, 3)
    edge_index = torch.tensor([[0, 1, 3], [1, 2, 2]])
    np.testing.assert_array_equal(layer(x, *edge_index), layer(x, *edge_index.numpy()))
