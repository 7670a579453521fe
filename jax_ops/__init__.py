"""Hand-written CUDA kernels for JAX."""

from jax_ops._clip import clip
from jax_ops._conv.causal import causal_conv1d
from jax_ops._conv.checkpoint import convolutions_saveable
from jax_ops._conv.conv1d import conv1d
from jax_ops._conv.transpose import conv_transpose1d
from jax_ops._core.extension import export_checks
from jax_ops._drop_in.accelerate import accelerate
from jax_ops._drop_in.hook import conv_general_dilated
from jax_ops._expand import expand_as
from jax_ops._explain import explain
from jax_ops._random.dropout import dropout
from jax_ops._random.uniform import uniform
from jax_ops._split import split

__all__ = [
    "accelerate",
    "causal_conv1d",
    "clip",
    "conv1d",
    "conv_general_dilated",
    "conv_transpose1d",
    "convolutions_saveable",
    "dropout",
    "expand_as",
    "explain",
    "export_checks",
    "split",
    "uniform",
]
