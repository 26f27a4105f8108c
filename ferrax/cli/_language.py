"""What the commands for language models share: the model, its tokenizer, and their errors."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from ferrax import models
from ferrax.cli import _process, _programs
from ferrax.cli._output import BadInput, console, described
from ferrax.models.language import LanguageModel
from ferrax.models.pretrained import bitsandbytes, hub
from ferrax.models.pretrained.fields import Fields


@contextlib.contextmanager
def as_bad_input(to_save_memory: str) -> Iterator[None]:
    """Report the errors whose messages name a fault in the user's model, data or options."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, ValueError, ImportError, FloatingPointError) as error:
        raise BadInput(_out_of_memory(error, to_save_memory) or described(error)) from None
    except jax.errors.JaxRuntimeError as error:
        if message := _out_of_memory(error, to_save_memory):
            raise BadInput(message) from None
        raise


def _out_of_memory(error: Exception, options: str) -> str | None:
    if not str(error).startswith("RESOURCE_EXHAUSTED"):
        return None
    return f"The device is out of memory. Try {options}, or a smaller model."


def labelled_lines(stderr: bool) -> Callable[..., None]:
    """A function that prints a label and its text, with rich's options."""
    out = console(stderr)
    return lambda label, text, **style: out.print(f"{label:15}{text}", soft_wrap=True, **style)


def quantization(source: hub.Pretrained, quantize: str | None) -> str | None:
    """The value of `--quantize` for a model whose files may be in 4 bits already."""
    if not bitsandbytes.settings(Fields(source.config, source.name)):
        return quantize
    if quantize == "none":
        raise BadInput(f"{source.name} is stored quantized. Leave out --quantize none.")
    return "nf4"


def load_model(
    source: str, param_dtype: str, revision: str | None, quantize: str | None, **options: Any
) -> Any:
    # The cache starts after planning, which needs a fresh compilation's count of memory, and may
    # compile for a GPU that could not load the result.
    if _process.is_ours():
        _programs.use_cache()
    if quantize == "none":
        quantization(hub.locate(source, revision=revision), quantize)  # which may refuse it
        quantize = None
    options |= {"revision": revision, "quantize": quantize}
    model = models.load(source, param_dtype=jax.numpy.dtype(param_dtype), **options)
    require_language_model(model, source)
    return model


def require_language_model(model: Any, source: str) -> None:
    if not isinstance(model, LanguageModel) or model._classifies:
        kind = "classifier" if getattr(model, "labels", None) else type(model).__name__
        raise BadInput(
            f"{source} is a {kind}, which generates no text. "
            "Name a language model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )


def require_vocabulary(model: Any, tokenizer: Any, used: Iterable[int]) -> None:
    """An added token that the model lacks does no harm unless it is used. Gemma 3 1B has one."""
    if (size := max(tokenizer.vocab_size, max(used) + 1)) > model.vocab_size:
        raise BadInput(
            f"The tokenizer needs {size:,} tokens, and the model has {model.vocab_size:,}. "
            "Use the tokenizer that it was trained with."
        )


@_process.without_pytorch()
def load_tokenizer(source: str, revision: str | None = None) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise BadInput(
            "The tokenizer comes from transformers, which is in the extra 'text' and needs no "
            "PyTorch. Run: pip install transformers jinja2"
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            os.path.expanduser(source), revision=revision, trust_remote_code=False
        )
    except Exception as error:  # its type depends on which file is missing or damaged
        raise BadInput(f"The tokenizer of {source} cannot be loaded: {error}") from None
    # Without its files, a tokenizer is built all the same, with nothing but special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BadInput(f"{source} has no tokenizer.json. Save its tokenizer beside config.json.")
    return tokenizer
