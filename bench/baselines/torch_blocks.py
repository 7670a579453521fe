"""The blocks under `torch.compile`, where PyTorch is installed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from bench.baselines.blocks import BLOCKS, Block, Ops
from bench.baselines.peers import torch_conv
from bench.harness.batches import Prepared, Trial
from bench.harness.results import COMPILED_PEER, Row
from bench.harness.timing import has_gpu
from bench.suites.blocks import inputs

_MOST_SLICES = 4  # the blocks with so few depthwise taps are all causal, with channels last


def _in_torch(torch: Any) -> Ops:
    functional = torch.nn.functional

    def normalize_heads(x: Any) -> Any:
        heads = x.unflatten(2, (-1, 128)).float()
        return (heads * (heads.square().sum(-1, True) + 1e-6).rsqrt()).to(x.dtype).flatten(2)

    def conv(x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
        """Inductor fuses a few shifted slices with their neighbours, and cannot fuse cuDNN."""
        if weight.shape[1] > 1 or weight.shape[2] > _MOST_SLICES:
            return torch_conv(torch, options)(x, weight, bias)
        padded, length = functional.pad(x, (0, 0, *options["padding"])), x.shape[1]
        y = sum(padded[:, k : k + length] * weight[:, 0, k] for k in range(weight.shape[2]))
        return y if bias is None else y + bias

    return Ops(
        conv,
        functional.conv_transpose1d,
        torch.split,
        {name: getattr(functional, name) for name in ("silu", "glu", "elu", "tanh", "sigmoid")}
        | {
            "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
            "leaky_relu": lambda x: functional.leaky_relu(x, 0.1),
        },
        torch.sin,
        lambda x, low, high: functional.pad(x, (low, high), "replicate"),
        normalize_heads,
        lambda values, like: torch.as_tensor(values).to(like),
    )


def _prepare(block: Block, small: bool, row: Row) -> Prepared:
    """Nothing runs until it is timed, as with the other peers."""
    arrays = inputs(block, small)

    @functools.cache
    def compiled() -> Callable[[], None]:
        torch = importlib.import_module("torch")
        torch.backends.cudnn.benchmark = True
        # The units are closures of one function, and each needs a program of its own.
        torch._dynamo.config.recompile_limit = len(BLOCKS)
        xs = [torch.from_dlpack(x).clone().requires_grad_() for x in arrays]
        function = functools.partial(torch.compile(block.written, dynamic=False), _in_torch(torch))
        dy = torch.utils._pytree.tree_map(torch.randn_like, function(*xs))

        def step() -> None:
            torch.autograd.grad(function(*xs), xs, dy)
            if has_gpu():
                torch.cuda.synchronize()

        return step

    return Prepared({(COMPILED_PEER, "step"): lambda: compiled()()})


def trials(small: bool) -> list[Trial]:
    if not importlib.util.find_spec("torch"):
        return []
    footprint = 0 if small else 6 << 30
    return [
        Trial(
            "blocks",
            name,
            functools.partial(_prepare, block, small),
            footprint,
            subject=COMPILED_PEER,
        )
        for name, block in BLOCKS.items()
    ]
