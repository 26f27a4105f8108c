"""The base of the models that transformers has too."""

import dataclasses
import json
from typing import Any

from ferrax import nn
from ferrax._util.files import PathLike
from ferrax.models.pretrained import adapters
from ferrax.models.pretrained.tensors import Place


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model was loaded from.

    Attributes:
        name: Its name on the hub, or its folder's absolute path.
        revision: Its commit on the hub.
        config_text: Its `config.json`, as text because a module's static fields must be hashable.
    """

    name: str
    revision: str | None
    config_text: str = dataclasses.field(repr=False)

    @property
    def config(self) -> dict[str, Any]:
        """The parsed `config.json`."""
        return json.loads(self.config_text)


class PretrainedModel(nn.Module):
    """A model whose weights can be read from and written for transformers.

    Attributes:
        origin: Where it was loaded from, or `None` if it was built here.
    """

    origin: Origin | None = None

    def save_adapter(self, folder: PathLike) -> None:
        """Write the adapters from `nn.add_lora` to a folder, as PEFT does."""
        adapters.save(self, folder)

    def load_adapter(self, folder: PathLike) -> None:
        """Read the LoRA adapters that `save_adapter` or PEFT wrote, in place of any it has.

        A variant such as DoRA is refused by name. After an error the model is unchanged.
        """
        adapters.load(self, folder)

    def pretrained_names(self) -> dict[str, Place]:
        """Maps the name of each layer in transformers to its place in this model."""
        raise NotImplementedError
