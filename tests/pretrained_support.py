"""What the comparisons with transformers share. It needs PyTorch."""

import numpy as np
import torch


class AllFloat64(torch.overrides.TorchFunctionMode):
    """A Llama of transformers computes its norms and angles in float32, even if it is float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(x):
            return torch.float64 if x is torch.float32 else x

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{name: wide(x) for name, x in (kwargs or {}).items()})


def assert_as_accurate(ours, theirs, exact, name, scale=0.0, terms=1):
    """Both round the same sums in another order, so ours may lose 2 bits more, and no more.

    A few numbers can be exact by chance, so theirs counts as at least a rounding of `scale`.
    PyTorch sums a product in blocks of about 192 terms and XLA in one run, whose error grows as the
    square root of its length. `terms` is the longest sum.
    """
    ours, theirs = (np.linalg.norm(np.asarray(x) - exact) for x in (ours, theirs))
    print(f"{name}: {ours:.1e} off, and transformers {theirs:.1e}")
    assert ours <= 4 * max(1, terms / 192) ** 0.5 * max(
        theirs, 2**-23 * max(scale, np.linalg.norm(exact))
    ), name


def their_tokens(model, prompt, **options):
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
        0, len(prompt) :
    ].tolist()
