"""The same cases in PyTorch, causal-conv1d and fla, for those that are installed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

from bench.harness import workloads
from bench.harness.batches import Prepared, Trial
from bench.harness.results import Row
from bench.harness.timing import has_gpu
from bench.suites.cases import Case

Function = Callable[..., Any]


def _channels_first(options: dict[str, Any]) -> Function:
    last = options.get("data_format") == "NLC"
    return lambda x: x.transpose(1, 2) if last else x


def torch_conv(torch: Any, options: dict[str, Any]) -> Function:
    functional = torch.nn.functional
    low, high = options.get("padding", (0, 0))
    turn = _channels_first(options)

    def conv(x: Any, weight: Any, bias: Any = None) -> Any:
        x = turn(x) if low == high else functional.pad(turn(x), (low, high))
        y = functional.conv1d(
            x,
            weight,
            bias,
            options.get("stride", 1),
            low if low == high else 0,
            options.get("dilation", 1),
            options.get("groups", 1),
        )
        return turn(getattr(functional, options["activation"])(y) if "activation" in options else y)

    return conv


def _pytorch(torch: Any, case: Case) -> Function:
    options, functional = case.options, torch.nn.functional
    match case.op:
        case "expand_as":
            return lambda x: x.expand(options["target"]).contiguous()
        case "conv1d":
            return torch_conv(torch, options)
        case "conv_transpose1d":
            named = {name: value for name, value in options.items() if name != "weight"}
            return lambda x, weight: functional.conv_transpose1d(x, weight, **named)
        case "dropout":
            return lambda x: functional.dropout(x, options["rate"])
        case "uniform":
            dtype, device = getattr(torch, case.dtype), "cuda" if has_gpu() else "cpu"
            return lambda: torch.rand(case.shape, dtype=dtype, device=device)
        case "clip":
            return lambda x, *bounds: torch.clamp(x, *(bounds or (options["min"], options["max"])))
        case "split":
            return lambda x: [
                p.clone(memory_format=torch.contiguous_format)
                for p in x.chunk(options["num_or_sections"], options["axis"])
            ]
    raise ValueError(f"PyTorch has no {case.op}")


def _causal_conv1d(torch: Any, case: Case) -> Function:
    conv = importlib.import_module("causal_conv1d").causal_conv1d_fn
    turn, activation = _channels_first(case.options), case.options.get("activation")
    return lambda x, w, b=None: turn(conv(turn(x), w[:, 0], b, activation=activation))


def _fla(torch: Any, case: Case) -> Function:
    conv = importlib.import_module("fla.modules.convolution").causal_conv1d
    activation = case.options.get("activation")
    return lambda x, w, b=None: conv(x, w[:, 0], b, activation=activation)[0]


_FUNCTIONS = {"PyTorch": _pytorch, "causal-conv1d": _causal_conv1d, "fla": _fla}


def _peers_of(case: Case) -> list[str]:
    options, installed = case.options, importlib.util.find_spec
    fused_dropout = case.op == "dropout" and options.keys() != {"rate"}
    short_causal = (
        has_gpu()
        and case.op == "conv1d"
        and options["weight"][1:] == [1, 4]
        and options.get("padding") == [3, 0]
    )
    able = {
        "PyTorch": case.op != "causal_conv1d" and not fused_dropout,
        "causal-conv1d": short_causal and installed("causal_conv1d"),
        "fla": short_causal and options.get("data_format") == "NLC" and installed("fla"),
    }
    return [name for name, can in able.items() if can]


def _prepare(name: str, case: Case, row: Row) -> Prepared:
    """Nothing runs until it is timed: cuDNN's search needs a quiet GPU, and is kept by thread."""
    arrays = workloads.build(case).inputs

    @functools.cache
    def loaded() -> tuple[Any, Function, list[Any]]:
        torch = importlib.import_module("torch")
        if has_gpu() and not torch.cuda.is_available():
            raise RuntimeError("this build of PyTorch cannot use the GPU; pass --no-peers")
        torch.backends.cudnn.benchmark = True
        inputs = [torch.from_dlpack(x).clone().requires_grad_() for x in arrays]
        return torch, _FUNCTIONS[name](torch, case), inputs

    @functools.cache
    def saved() -> tuple[Any, Any]:
        torch, function, inputs = loaded()
        y = function(*inputs)
        return y, [torch.randn_like(part) for part in (y if isinstance(y, list) else [y])]

    def forward() -> None:
        torch, function, inputs = loaded()
        function(*inputs)
        if has_gpu():
            torch.cuda.synchronize()

    def backward() -> None:
        (torch, _, inputs), (y, dy) = loaded(), saved()
        torch.autograd.grad(y, inputs, dy, retain_graph=True)
        if has_gpu():
            torch.cuda.synchronize()

    return Prepared(
        {(name, "forward"): forward} | ({(name, "backward"): backward} if arrays else {})
    )


def trials(cases: Sequence[Case]) -> list[Trial]:
    """A peer's backward keeps what its forward saved."""
    if not importlib.util.find_spec("torch"):
        return []
    return [
        Trial(
            "cases",
            case.name,
            functools.partial(_prepare, name, case),
            # PyTorch lives in the memory that JAX's pool has not taken.
            2 * case.footprint,
            subject=name,
            x64=case.dtype == "float64",
        )
        for case in cases
        for name in _peers_of(case)
    ]
