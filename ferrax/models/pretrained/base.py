"""The base of the models that transformers has too."""

import dataclasses
import json
from typing import Any

from ferrax import nn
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

    def pretrained_names(self) -> dict[str, Place]:
        """Maps the name of each layer in transformers to its place in this model."""
        raise NotImplementedError
