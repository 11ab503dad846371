"""Passes over a traced graph. On small tensors, its time is the number of its calls."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

_CALL_SECONDS, _ELEMENT_SECONDS = 2e-6, 3e-10


def purified(module: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Without writes in place or unused results, and with its constant parts worked out."""
    if any(map(_writes, module.graph.nodes)):
        module = make_fx(torch.func.functionalize(module))(*inputs)
    if any(map(_writes, module.graph.nodes)):
        raise NotImplementedError("the function changes a tensor outside it")
    _prune(module)
    values = _values(module, inputs)
    constant: set[fx.Node] = set()
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_function") and constant.issuperset(node.all_input_nodes):
            constant.add(node)
    for node in list(module.graph.nodes):
        if (
            node in constant
            and isinstance(values[node], Tensor)
            and not constant >= set(node.users)
        ):
            name = f"folded_{node.name}"
            module.register_buffer(name, values[node].detach())
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(name), propagate_meta=True)
    _prune(module)
    return module


def streamlined(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    return module.forward


def estimated_seconds(module: fx.GraphModule) -> float:
    """Of one call, less its matrix products: the part that compilation can save."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    results = [n.meta.get("val") for n in calls if not getattr(n.target, "is_view", False)]
    elements = sum(result.numel() for result in results if isinstance(result, Tensor))
    return len(calls) * _CALL_SECONDS + elements * _ELEMENT_SECONDS


def raises(module: fx.GraphModule) -> bool:
    return any(map(_checks, module.graph.nodes))


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """A new graph on the same constants."""
    return fx.GraphModule(module, copy.deepcopy(module.graph))


def _values(module: fx.GraphModule, inputs: Sequence[Tensor]) -> dict[fx.Node, Any]:
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(*inputs)
    return interpreter.env


def _prune(module: fx.GraphModule) -> None:
    module.graph.eliminate_dead_code(lambda n: n.op in ("placeholder", "output") or _checks(n))
    module.recompile()


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _checks(node: fx.Node) -> bool:
    """Whether it is called for the error that it may raise."""
    return isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.returns
