"""The loss of rows that were packed for a model, against whole logits of each example alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from support import assert_close, in_float64, normal, quick_jit

import ferrax as fx
from ferrax.data.text.tokens import Example
from ferrax.models import Experts, Recurrence, Rotary

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
LONGEST, TERMS = 64, 16  # the square root of the targets, and two layers


def chat(prompt, answer, rejected=None):
    ids = np.int32([*prompt, *answer, 1])  # the last is masked, as the newline after a turn is
    learned = (np.arange(len(ids)) >= len(prompt)) & (ids != 1)
    return Example(ids, learned, rejected=rejected and chat(prompt, rejected))


def chats(paired=False):
    rng = np.random.default_rng(0)

    def words(most):
        return rng.integers(2, 32, rng.integers(1, most)).tolist()

    header = [2, 3]
    systems = [header + rng.integers(2, 32, n).tolist() for n in (30, 20, 0)]
    return [
        chat(systems[i % 3] + words(12), words(16), words(16) if paired else None)
        for i in range(24)
    ]


def llama(remat=False, dtype=None, **options):
    sizes = {"features": 16, "mlp_features": 24, "num_heads": 4, "num_kv_heads": 2, "num_layers": 2}
    config = fx.models.LlamaConfig(32, **sizes | options)
    return fx.models.Llama(config, remat=remat, dtype=dtype, rngs=nnx.Rngs(0))


def gpt():
    sizes = {"context_length": LONGEST, "features": 16, "num_heads": 2, "num_layers": 2}
    return fx.models.GPT(32, **sizes, rngs=nnx.Rngs(0))


def long_rope(short):
    return llama(rotary=(Rotary(long_scaling=4.0, short_context=short),) * 2)


def adapted(model):
    fx.nn.add_lora(model, rank=2, rngs=nnx.Rngs(1))
    state = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: normal(*x.shape, seed=x.size) / 16, state))
    return model


def log_probabilities(model, examples):
    """Of each example's targets together."""
    ids, learned, real = np.zeros((3, len(examples), LONGEST), np.int32)
    for i, x in enumerate(examples):
        n = len(x.token_ids)
        ids[i, :n], learned[i, :n], real[i, :n] = x.token_ids, x.learned, 1
    every = jax.nn.log_softmax(model(ids, real))[:, :-1]
    return (jnp.take_along_axis(every, ids[:, 1:, None], -1)[..., 0] * learned[:, 1:]).sum(-1)


def one_by_one(model):
    return -log_probabilities(model, chats()).sum() / sum(x.learned.sum() for x in chats())


def passes(loss, model):
    """A function of the adapters and the other weights, and those."""
    graph, *state = nnx.split(model, nnx.LoRAParam, ...)
    return jax.value_and_grad(lambda *state: loss(nnx.merge(graph, *state))), state


def expected(loss, model):
    function, state = passes(loss, model)
    return in_float64(function, *state)


# Each with the layout of its rows, and its mark.
MODELS = {
    "windows": (lambda: llama(window=(5, None)), "subtree_sizes", slow),
    "recomputed": (lambda: llama(remat=True, window=40), "subtree_sizes", exhaustive),
    "offloaded": (lambda: llama(remat="offload"), "subtree_sizes", exhaustive),
    "capped": (
        lambda: llama(norms="around", attention_softcap=2.0, logit_softcap=3.0, logit_divisor=2.0),
        "subtree_sizes",
        exhaustive,
    ),
    "fused and gated": (
        lambda: llama(fused_projections=True, gate_attention=True, normalize_qk=True),
        "subtree_sizes",
        exhaustive,
    ),
    "experts": (lambda: llama(experts=Experts(4, 2, 8)), "subtree_sizes", exhaustive),
    "recurrent": (
        lambda: llama(recurrence=(Recurrence(1, 1, 4, 4), None)),
        "segment_ids",
        exhaustive,
    ),
    "within the short context": (lambda: long_rope(LONGEST), "subtree_sizes", exhaustive),
    "beyond it": (lambda: long_rope(40), "segment_ids", exhaustive),
    "gpt": (gpt, "subtree_sizes", exhaustive),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=x[2]) for name, x in MODELS.items()])
def test_the_loss_and_the_gradients_are_those_of_each_example_alone(name):
    model = adapted(MODELS[name][0]())
    rows = fx.data.pack(chats(), 448, model=model)
    assert rows.keys() == {"token_ids", "targets", MODELS[name][1], "target_indices"}
    assert rows["targets"].shape[1] > 256  # so attention runs in tiles
    function, state = passes(lambda model: model.loss(**rows), model)
    assert_close(quick_jit(function)(*state), expected(one_by_one, model), terms=TERMS)


@exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype):
    model = adapted(llama(dtype=jnp.dtype(dtype), window=(5, None)))
    rows = fx.data.pack(chats(), 448, model=model)
    function, state = passes(lambda model: model.loss(**rows), model)
    want = expected(one_by_one, adapted(llama(window=(5, None))))
    assert_close(quick_jit(function)(*state), want, dtype=jnp.dtype(dtype), terms=2)


def preference_loss(reference, model):
    pairs = chats(paired=True)
    chosen, rejected = (
        log_probabilities(model, x) - log_probabilities(reference, x)
        for x in (pairs, [x.rejected for x in pairs])
    )
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


@exhaustive
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("devices", [1, 4])
def test_an_update_of_fit_on_several_devices(devices, paired):
    model, reference = adapted(llama(window=(5, None))), llama(window=(5, None))
    rows = fx.data.pack(chats(paired), 320, 4, model=model)
    mesh = jax.make_mesh((devices,), ("data",)) if devices > 1 else None
    options = {"batch_size": devices, "mesh": mesh, "progress": False}
    scoring = {"objective": lambda m, batch: m.loss(**batch), "batch_weight": fx.data.count_targets}
    if paired:
        rows = fx.train.with_reference(nnx.clone(reference), rows, **options)
        scoring = {"objective": fx.train.dpo_objective(), "batch_weight": fx.data.count_pairs}
    loss = functools.partial(preference_loss, reference) if paired else one_by_one
    want = expected(loss, model)
    before = jax.tree.map(np.array, nnx.state(model, nnx.LoRAParam))
    rate, accumulate = 2.0**20, len(rows["targets"]) // devices  # the step dwarfs the weights
    history = fx.fit(
        model, rows, optimizer=optax.sgd(rate), epochs=1, accumulate=accumulate, **options | scoring
    )
    grads = jax.tree.map(lambda a, b: (a - b) / rate, before, nnx.state(model, nnx.LoRAParam))
    assert_close((history["loss"][0], grads), want, terms=TERMS)


@slow
def test_each_target_keeps_its_own_loss_and_weight_and_none_may_be_missed():
    model = llama(num_layers=1)
    rows = fx.data.pack(chats()[:4], 96, model=model)
    indices, weights = rows.pop("target_indices"), np.abs(normal(*rows["targets"].shape))
    loss = quick_jit(
        lambda x: model.loss(**rows, target_indices=x, weights=weights, reduction="none")
    )
    assert_close(loss(indices), loss(None))
    for wrong in (indices[0, 1], 10**6):
        changed = indices.copy()
        changed[0, 0] = wrong
        assert np.isnan(loss(changed)).all()


IDS, SIZES = np.arange(6), np.int32([6, 2, 1, 3, 2, 1])


def test_what_cannot_follow_a_tree_is_refused():
    class Own(fx.models.GPT):
        def features(self, token_ids, attention_mask=None, segment_ids=None):
            return super().features(token_ids, attention_mask, segment_ids)

    class OwnLoss(fx.models.Llama):
        def loss(self, token_ids, targets, segment_ids=None, **_):
            return super().loss(token_ids, targets, segment_ids=segment_ids)

    recurrent = nnx.eval_shape(lambda: llama(recurrence=Recurrence(1, 1, 2, 2)))
    own_loss = nnx.eval_shape(lambda: OwnLoss(llama().config, rngs=nnx.Rngs(0)))
    balanced = nnx.eval_shape(lambda: llama(experts=Experts(4, 2, 8), router_loss_weight=0.5))
    own = nnx.eval_shape(
        lambda: Own(32, context_length=8, features=4, num_heads=1, num_layers=1, rngs=nnx.Rngs(0))
    )
    assert [x.max_shared_length for x in (recurrent, balanced, own, own_loss)] == [0, 0, 0, 0]
    for model, given, message in [
        (recurrent, {}, "cannot follow a tree"),
        (balanced, {}, "can share none"),
        (recurrent, {"segment_ids": IDS}, "Leave out attention_mask and segment_ids"),
        (recurrent, {"subtree_sizes": SIZES[1:]}, r"in the shape of the token ids, \(6,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.loss(IDS, IDS, **{"subtree_sizes": SIZES} | given)


@exhaustive
def test_an_example_that_outgrows_its_positions_gives_nan():
    assert np.isfinite(long_rope(4)(IDS, subtree_sizes=SIZES)).all()
    assert np.isnan(long_rope(3)(IDS, subtree_sizes=SIZES)).all()
    ids = np.ones(LONGEST + 1, int)
    for layout in ({"segment_ids": ids}, {"subtree_sizes": np.arange(len(ids), 0, -1)}):
        assert np.isnan(quick_jit(lambda model, x: model(ids, **x))(gpt(), layout)[-1]).all()


@exhaustive
def test_padding_that_outgrows_the_positions_leaves_the_gradients_alone():
    rows = fx.data.pack(chats(), 448, 4)
    assert (rows["segment_ids"] == 0).sum(-1).max() > LONGEST
    graph, state = nnx.split(gpt())

    def of_every_weight(loss):
        return jax.value_and_grad(lambda state: loss(nnx.merge(graph, state)))

    got = quick_jit(of_every_weight(lambda model: model.loss(**rows)))(state)
    want = in_float64(of_every_weight(one_by_one), state)
    # Side by side, as the gradient of the keys' bias is only rounding.
    assert_close(*((x, ravel_pytree(grads)[0]) for x, grads in (got, want)), terms=TERMS)


@exhaustive
def test_weights_that_may_be_one_a_row_get_a_warning():
    model, ids = llama(num_layers=1), np.ones((3, 3), int)
    loss = functools.partial(model.loss, ids, ids, target_indices=np.int32([[0, 1, 2, 3]] * 3))
    with pytest.warns(UserWarning, match="weights"):
        jax.eval_shape(lambda: loss(weights=np.arange(3.0)))
