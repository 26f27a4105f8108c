"""Loading a pretrained model as the class that its configuration names."""

import json
import os
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ferrax.models.llama import Llama
from ferrax.models.pretrained import hub, llama, tensors
from ferrax.models.pretrained.base import Origin
from ferrax.models.pretrained.fields import Fields


def load(
    source: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    *,
    remat: bool = False,
    revision: str | None = None,
) -> Any:
    """Load a pretrained model, as the class that its `config.json` names. It is in eval mode.

    Args:
        source: A name on the Hugging Face hub, or a folder that `save_pretrained` wrote.
        dtype: The dtype to compute in, by default that of the parameters.
        param_dtype: The dtype of the parameters, by default float32.
        remat: Save only each block's input, and recompute the rest in the backward pass.
        revision: A branch, tag or commit on the hub.
    """
    hub.require_float(dtype)
    hub.require_float(param_dtype)
    found = hub.locate(source, revision=revision)
    config = Fields(found.config, found.name)
    config.choice("model_type", None, llama.FAMILIES)
    options = llama.options(config)
    options |= {"remat": remat, "dtype": dtype, "param_dtype": param_dtype or jnp.float32}
    model = nnx.eval_shape(lambda: Llama(**options, rngs=nnx.Rngs(0)))
    tensors.fill(
        tensors.table(model, model.pretrained_names()),
        found.stored(),
        f"The weights of {found.name} do not fit its config.json.",
        lambda name, shape: None,
    )
    model.origin = Origin(found.source, found.revision, json.dumps(found.config))
    model.eval()
    return model
