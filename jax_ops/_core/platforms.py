"""`lax.platform_dependent`, which traces only one branch where a lowering knows the platform."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

KNOWN = ("cuda", "cpu")

_platform = jax.make_user_context("")


def lowering_for(platform: str) -> contextlib.AbstractContextManager[Any]:
    return _platform(platform if platform in KNOWN else "")


def by_platform(*args: Any, default: Callable[..., Any], **branches: Callable[..., Any]) -> Any:
    if _platform.value:
        return branches.get(_platform.value, default)(*args)
    return lax.platform_dependent(*args, default=default, **branches)
