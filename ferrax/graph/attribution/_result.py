"""The result of `attribute`, and its plots."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrax._util.arguments import require_whole
from ferrax._util.plots import new_grid
from ferrax._util.text import printable

_MOST_BARS = 20
_LONGEST_NAME = 20
_RAISES, _LOWERS = "#b2182b", "#2166ac"  # the ends of the color map for images


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """How much each element of each example counts towards one output.

    Attributes:
        values: The attributions, in the shape of the input.
        inputs: The examples.
        targets: The index of the output that was explained, for each example.
        outputs: The value of that output, for each example.
        method: The name of the method.
        completeness_error: For integrated gradients, each example's sum of `values` minus the
            change in its output from the baseline. More `steps` bring it closer to 0.
        feature_names: The columns, if the input was a DataFrame.
    """

    values: np.ndarray
    inputs: np.ndarray
    targets: np.ndarray
    outputs: np.ndarray
    method: str
    completeness_error: np.ndarray | None = None
    feature_names: Sequence[str] | None = None

    def __repr__(self) -> str:
        text = f"{self.method} of shape {self.values.shape}"
        if self.completeness_error is not None:
            text += f", completeness error up to {np.abs(self.completeness_error).max():.2g}"
        return f"<Attribution: {text}>"

    def plot(self, *, examples: int | None = None, feature_names: Any = None) -> Any:
        """Return a Matplotlib figure of the first examples: heat maps for images, else bars.

        Red raises the output and blue lowers it. Each example has its own scale. An image's
        channels are summed, and a table shows its 20 largest attributions.

        Args:
            examples: How many to show. By default, up to 8 images or 3 rows of a table.
            feature_names: A name for each column of a table.
        """
        shape = self.values.shape[self.targets.ndim :]
        if len(shape) > 3:
            raise ValueError(
                f"plot draws tables and images, but each example has the shape {shape}. "
                "Plot a slice of .values yourself."
            )
        examples = (8 if len(shape) > 1 else 3) if examples is None else examples
        require_whole(examples=examples)
        values, inputs = (a.reshape(-1, *shape)[:examples] for a in (self.values, self.inputs))
        titles = [
            f"output {target}: {output:.3g}"
            for target, output in zip(self.targets.flat, self.outputs.flat[:examples], strict=False)
        ]
        if len(shape) > 1:
            figure = _heat_maps(values, inputs, titles)
        else:
            names = self.feature_names if feature_names is None else feature_names
            values, inputs = (a.reshape(len(a), -1) for a in (values, inputs))
            figure = _bars(values, inputs, titles, names)
        figure.suptitle(self.method.replace("_", " "), fontsize=10)
        return figure


def _heat_maps(values: np.ndarray, inputs: np.ndarray, titles: Sequence[str]) -> Any:
    figure, panels = new_grid(2, len(values), (1.2, 1.45))
    for heat, image, title, (above, below) in zip(values, inputs, titles, panels.T, strict=True):
        heat, image = np.atleast_3d(heat).sum(-1), np.atleast_3d(image)
        image = image if image.shape[-1] == 3 else image.mean(-1)
        above.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray")
        above.set_title(title, fontsize=8)
        largest = np.abs(heat).max(where=np.isfinite(heat), initial=0)
        below.set_facecolor("black")  # shows through where a value is NaN
        below.imshow(heat / (largest or 1), cmap="RdBu_r", vmin=-1, vmax=1)
        below.set_xlabel(f"max {largest:.2g}", fontsize=8)
        for panel in (above, below):
            panel.set(xticks=[], yticks=[])
    return figure


def _bars(values: np.ndarray, inputs: np.ndarray, titles: Sequence[str], names: Any) -> Any:
    count = values.shape[1]
    names = [f"x[{i}]" for i in range(count)] if names is None else list(map(str, names))
    if len(names) != count:
        raise ValueError(f"feature_names has {len(names)} names, for {count} features.")
    names = [name[:_LONGEST_NAME] + "…" * (len(name) > _LONGEST_NAME) for name in names]
    figure, panels = new_grid(1, len(values), (4, 1.1 + 0.22 * min(count, _MOST_BARS)))
    for row, given, title, panel in zip(values, inputs, titles, panels[0], strict=True):
        order = np.argsort(np.abs(row))[-_MOST_BARS:]
        labels = [f"{printable(names[i])} = {given[i]:.3g}" for i in order]
        panel.barh(range(len(order)), row[order], color=np.where(row[order] > 0, _RAISES, _LOWERS))
        panel.set_yticks(range(len(order)), labels, parse_math=False, fontsize=9)
        panel.axvline(0, color="gray", linewidth=0.8)
        panel.set_title(title, fontsize=9)
    return figure
