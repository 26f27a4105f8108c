"""The models in fixtures/decoders-0.1.zip. Running this file with Ferrax 0.1 wrote its contents."""

import sys
from pathlib import Path

import numpy as np
import optax
from flax import nnx

import ferrax as fx

IDS = np.arange(24).reshape(4, 6) * 5 % 7
SIZES = {"features": 4, "mlp_features": 6, "num_heads": 2, "num_layers": 2}
VARIANT = {"num_kv_heads": 1, "window": (None, 3), "normalize_qk": True, "attention_dropout": 0.1}


def built(name, seed=0):
    if name == "gpt":
        return fx.models.GPT(7, context_length=6, **SIZES, dropout=0.1, rngs=nnx.Rngs(seed))
    return fx.models.Llama(fx.models.LlamaConfig(7, **SIZES, **VARIANT), rngs=nnx.Rngs(seed))


def tuned(model, folder, epochs):
    fx.nn.add_lora(model, rank=2, rngs=nnx.Rngs(1))
    options = {"loss": fx.losses.cross_entropy, "optimizer": optax.sgd(0.1), "progress": False}
    return fx.fit(model, (IDS, IDS), epochs=epochs, checkpoint_dir=folder, **options)


def logits(model):
    model.eval()
    return fx.compile(model)(IDS)


if __name__ == "__main__":
    for name in ("llama", "gpt"):
        folder, model = Path(sys.argv[1], name), built(name)
        folder.mkdir(parents=True)
        fx.save(model, folder / "weights.safetensors")
        base = logits(model)
        model.train()
        tuned(model, folder / "run", 1)
        model.save_adapter(folder / "adapter")
        np.save(folder / "logits.npy", [base, logits(model)])
