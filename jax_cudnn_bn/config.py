"""Settings, for the whole process or for one block of one thread.

An argument beats `override`, which beats `update`, which beats `JAX_CUDNN_BN_<NAME>` in the
environment. A change through `update` or `override` reaches functions that are already jitted.
"""

import contextlib
import dataclasses
import difflib
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import jax

__all__ = ["Settings", "current", "override", "reset", "update"]

Mode = Literal["auto", "persistent", "spatial"]

_ENV_PREFIX = "JAX_CUDNN_BN_"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The value of every setting, as one call sees them."""

    implementation: Literal["auto", "cuda", "cudnn", "xla"] = "auto"
    mode: Mode = "auto"
    layout: Literal["NHWC", "NCHW"] = "NHWC"
    kernel_layout: Literal["auto", "NHWC", "NCHW"] = "auto"
    autotune: bool = False
    workspace_limit: int | None = None
    forward_mode: bool = False
    fuse: Literal["auto", "off", "always"] = "auto"


def suggestion(word: object, known: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def _one_of(*plain: str, **aliases: str) -> Callable[[str, Any], str]:
    spellings = {word: word for word in plain} | aliases
    by_lower_case = {word.lower(): meaning for word, meaning in spellings.items()}

    def parse(label: str, value: Any) -> str:
        if isinstance(value, str) and value.lower() in by_lower_case:
            return by_lower_case[value.lower()]
        choices = ", ".join(map(repr, spellings))
        raise ValueError(
            f"{label} must be one of {choices}; got {value!r}.{suggestion(value, plain)}"
        )

    return parse


def _flag(label: str, value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{label} must be True or False; got {value!r}.")
    return word in ("1", "true", "yes", "on")


def _byte_count(label: str, value: Any) -> int | None:
    if str(value).lower() == "none":
        return None
    if isinstance(value, str | numbers.Integral) and str(value).isdecimal():
        return int(str(value))
    raise ValueError(f"{label} must be None or a whole number of bytes from 0; got {value!r}.")


_LAYOUT_ALIASES = {"NLC": "NHWC", "NCL": "NCHW", "NDHWC": "NHWC", "NCDHW": "NCHW"}
_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "implementation": _one_of("auto", "cuda", "cudnn", "xla"),
    "mode": _one_of("auto", "persistent", "spatial"),
    "layout": _one_of("NHWC", "NCHW", **_LAYOUT_ALIASES),
    "kernel_layout": _one_of("auto", "NHWC", "NCHW", **_LAYOUT_ALIASES),
    "autotune": _flag,
    "workspace_limit": _byte_count,
    "forward_mode": _flag,
    "fuse": _one_of("auto", "off", "always"),
}

# These are part of jit's cache key, which a plain global would not be.
_UNSET = "unset"
_CONTEXTS = {name: jax.make_user_context(_UNSET) for name in _PARSERS}


def _parse(values: dict[str, Any]) -> dict[str, Any]:
    for name in values.keys() - _PARSERS.keys():
        raise ValueError(
            f"{name!r} is not a setting; the settings are {', '.join(_PARSERS)}."
            + suggestion(name, _PARSERS)
        )
    return {name: _PARSERS[name](name, value) for name, value in values.items()}


def update(**settings: Any) -> None:
    """Changes settings for the whole process. If one is invalid, none changes."""
    for name, value in _parse(settings).items():
        _CONTEXTS[name].set_global(value)


def reset() -> None:
    """Undoes every `update`."""
    for context in _CONTEXTS.values():
        context.set_global(_UNSET)


@contextlib.contextmanager
def override(**settings: Any) -> Iterator[None]:
    """Changes settings for this thread, until the block ends."""
    with contextlib.ExitStack() as stack:
        for name, value in _parse(settings).items():
            stack.enter_context(_CONTEXTS[name](value))
        yield


def current(**arguments: Any) -> Settings:
    """The settings in force for a call with these arguments. None means not given."""
    values = _parse({name: value for name, value in arguments.items() if value is not None})
    for name in _PARSERS.keys() - values.keys():
        variable = _ENV_PREFIX + name.upper()
        if (value := _CONTEXTS[name].value) != _UNSET:
            values[name] = value
        elif text := os.environ.get(variable, "").strip():
            values[name] = _PARSERS[name](f"The environment variable {variable}", text)
    return Settings(**values)


def _warn_of_misspelt_variables() -> None:
    known = [name.upper() for name in _PARSERS]
    for variable in os.environ:
        name = variable.removeprefix(_ENV_PREFIX)
        if name != variable and name not in known and (hint := suggestion(name, known)):
            warnings.warn(f"{variable} is ignored: {name!r} is not a setting.{hint}", stacklevel=2)


_warn_of_misspelt_variables()
