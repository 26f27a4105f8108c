"""`Checkpoints`, with which users save and restore a training loop of their own."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ferrax._util.arguments import require_whole
from ferrax._util.files import PathLike
from ferrax._util.nodes import dotted, is_key
from ferrax.train.checkpoints._location import location_of
from ferrax.train.checkpoints._store import Store
from ferrax.train.checkpoints._structure import Structure


class Checkpoints:
    """Saves and restores checkpoints like those of `fit`, in a training loop of your own.

    Args:
        folder: A folder that is new, empty, or was used by this class before, or a bucket's URL.
            With several processes, they must all share it.
        keep: How many of the newest checkpoints to keep.

    Here and in `fit`, `nnx.Cache` and `nnx.Intermediate` variables are restored only if the model
    has them all, in the same sizes.
    """

    def __init__(self, folder: PathLike, *, keep: int = 3) -> None:
        require_whole(keep=keep)
        self._location, self._keep = location_of(folder), keep

    def save(self, step: int, state: Any, notes: Any = None) -> None:
        """Write a model, an optimizer or a tuple of them, with notes that JSON can hold.

        The optimizer is an `nnx.Optimizer`. This writes every array, and returns once they are on
        the disk.
        """
        step = step.item() if getattr(step, "shape", None) == () else step  # type: ignore[attr-defined]
        require_whole(0, step=step)
        try:
            nnx.update(state, nnx.state(state))
        except ValueError as error:
            raise TypeError(
                "This state could not be restored in place. Keep optax's state in an "
                "nnx.Optimizer, and other arrays in nnx.Variable."
            ) from error
        store = Store(self._location, self._keep)
        with store.locked():
            if (newest := store.newest_step()) > step:
                raise ValueError(
                    f"Step {newest} in {store} is later than step {step}. "
                    "Restore it, or use another folder."
                )
            store.save(step, _arrays_of(state), Structure.of(state), {"step": step, "user": notes})

    def restore(self, state: Any) -> tuple[int, Any]:
        """Fill `state` in place from the newest intact checkpoint.

        Returns its step and notes, or `(0, None)` if there is no checkpoint.
        """
        store = Store(self._location, self._keep)
        with store.opened():
            found = store.restore(_arrays_of(state), Structure.of(state))
        if found is None:
            return 0, None
        arrays, notes = found

        def new(path: Any, x: Any) -> Any:
            y = arrays[dotted(path)]
            return jax.random.wrap_key_data(y, impl=jax.random.key_impl(x)) if is_key(x) else y

        nnx.update(state, jax.tree.map_with_path(new, nnx.state(state)))
        return notes["step"], notes.get("user")


def _arrays_of(state: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(nnx.state(state))
    return {
        dotted(path): jax.random.key_data(x) if is_key(x) else jnp.asarray(x) for path, x in pairs
    }
