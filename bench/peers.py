"""The same cases in PyTorch, causal-conv1d and fla, for those that are installed."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from bench.cases import Case
from bench.timing import Thunk
from bench.workloads import Workload

Function = Callable[..., Any]


def _module(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name.split(".")[0]) else None


def _torch_conv(torch: Any, case: Case) -> Function:
    options, functional = case.options, torch.nn.functional
    low, high = options.get("padding", (0, 0))
    turn = (lambda x: x.transpose(1, 2)) if options.get("data_format") == "NLC" else (lambda x: x)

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


def _torch_function(torch: Any, case: Case) -> Function | None:
    options, functional = case.options, torch.nn.functional
    match case.op:
        case "expand_as":
            return lambda x: x.expand(options["target"]).contiguous()
        case "conv1d":
            return _torch_conv(torch, case)
        case "conv_transpose1d":
            named = {name: value for name, value in options.items() if name != "weight"}
            return lambda x, weight: functional.conv_transpose1d(x, weight, **named)
        case "dropout" if options.keys() == {"rate"}:
            return lambda x: functional.dropout(x, options["rate"])
        case "uniform":
            return lambda: torch.rand(case.shape, dtype=getattr(torch, case.dtype), device="cuda")
        case "clip":
            return lambda x, *bounds: torch.clamp(x, *(bounds or (options["min"], options["max"])))
        case "split":
            return lambda x: [
                p.clone(memory_format=torch.contiguous_format)
                for p in x.chunk(options["num_or_sections"], options["axis"])
            ]
    return None


def _causal_functions(case: Case) -> dict[str, Function]:
    options = case.options
    if case.op != "conv1d" or options["weight"][1:] != [1, 4] or options.get("padding") != [3, 0]:
        return {}
    last, activation = options.get("data_format") == "NLC", options.get("activation")
    turn = (lambda x: x.transpose(1, 2)) if last else (lambda x: x)
    found: dict[str, Function] = {}
    if dao := _module("causal_conv1d"):
        found["causal-conv1d"] = lambda x, w, b=None: turn(
            dao.causal_conv1d_fn(turn(x), w[:, 0], b, activation=activation)
        )
    if last and (fla := _module("fla.modules.convolution")):
        found["fla"] = lambda x, w, b=None: fla.causal_conv1d(x, w[:, 0], b, activation=activation)[
            0
        ]
    return found


def thunks(case: Case, workload: Workload) -> dict[tuple[str, str], Thunk]:
    """A thunk for each (peer, direction). Backward keeps what its forward saved."""
    torch = _module("torch")
    if torch is None or not torch.cuda.is_available():
        return {}
    torch.backends.cudnn.benchmark = True
    torch.cuda.empty_cache()
    inputs = [torch.from_dlpack(x).clone().requires_grad_() for x in workload.inputs]

    def finished(work: Thunk) -> Thunk:
        return lambda: (work(), torch.cuda.synchronize())[1]

    def both(name: str, function: Function) -> dict[tuple[str, str], Thunk]:
        timed = {(name, "forward"): finished(lambda: function(*inputs))}
        if inputs:
            y = function(*inputs)
            dy = (
                [torch.randn_like(part) for part in y]
                if isinstance(y, list)
                else torch.randn_like(y)
            )
            timed[name, "backward"] = finished(
                lambda: torch.autograd.grad(y, inputs, dy, retain_graph=True)
            )
        return timed

    functions = {"PyTorch": _torch_function(torch, case), **_causal_functions(case)}
    return {
        key: thunk for name, f in functions.items() if f for key, thunk in both(name, f).items()
    }
