"""Lets `jax.checkpoint` save the results of convolutions."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax_ops._core.dispatch import kernel_p


def convolutions_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint` that saves the results of this package's convolutions.

    JAX's own policies do not know them. To have both:

        policies = jax.checkpoint_policies
        policy = policies.save_from_both_policies(policies.dots_saveable, convolutions_saveable)
    """
    return primitive is kernel_p and params["call"].kernel.has_plans


@dataclasses.dataclass(frozen=True)
class AsForLax:
    """A policy that treats a kernel as `policy` treats the `lax` convolution with its weight."""

    policy: Callable[..., Any]
    originals: tuple[Any, ...]  # equations

    def __call__(self, primitive: Any, *avals: Any, **params: Any) -> Any:
        if convolutions_saveable(primitive, *avals, **params):
            for eqn in self.originals:
                if any(aval.size == eqn.invars[1].aval.size for aval in avals[:2]):
                    return self.policy(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params)
        return self.policy(primitive, *avals, **params)
