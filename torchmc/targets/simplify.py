"""Takes out of a traced graph what autograd and `vmap` put in needlessly: about half of it."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from torchmc.targets import graphs
from torchmc.targets.graphs import name_of
from torchmc.targets.priors import compact

aten = torch.ops.aten

_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_COPIES = ("clone", "detach", "alias", "lift_fresh_copy", "expand", "reshape")
_RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


def simplified(module: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """An equal graph, with no writes in place."""
    if any(map(graphs.writes, module.graph.nodes)):
        module = _functional(module, inputs)
    if any(map(graphs.writes, module.graph.nodes)):
        raise NotImplementedError("the function changes a tensor outside it")
    graphs.prune(module)
    # The rewrites keep every value but not its layout, on which these operations depend.
    if not any("strided" in name_of(node) for node in module.graph.nodes):
        _Simplifier(module, inputs).run()
        graphs.prune(module)
    return module


def _functional(module: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    # Only what derives from an argument is made functional, so the constants become arguments.
    nodes = module.graph.find_nodes(op="get_attr")
    constants = {node: attrgetter(node.target)(module) for node in nodes}

    def run(given: Sequence[Tensor], held: Sequence[Tensor]) -> Any:
        return fx.Interpreter(module).run(*given, initial_env=dict(zip(nodes, held, strict=True)))

    return make_fx(lambda *given: torch.func.functionalize(run)(given, [*constants.values()]))(
        *inputs
    )


def with_fusible_products(module: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """A copy in which a product with a vector is a sum, which a compiler can fuse with the rest."""
    module = graphs.copied(module)
    for node, value in graphs.values_of(module, inputs).items():
        if name_of(node) == "bmm" and 1 in value.shape[1:]:
            left, right = node.args
            call = module.graph.call_function
            with module.graph.inserting_before(node):
                if value.shape[2] == 1:
                    right, along = call(aten.transpose.int, (right, 1, 2)), 2
                else:
                    left, along = call(aten.transpose.int, (left, 1, 2)), 1
                terms = call(aten.mul.Tensor, (left, right))
                node.replace_all_uses_with(call(aten.sum.dim_IntList, (terms, [along], True)))
    graphs.prune(module)
    return module


class _Simplifier:
    """One pass from the inputs to the outputs, with an example of each node's value at hand."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> None:
        self._module, self._graph = module, module.graph
        self._values = graphs.values_of(module, inputs)
        self._constants = {node for node in self._graph.nodes if node.op == "get_attr"}
        self._seen: dict[str, fx.Node] = {}

    def run(self) -> None:
        for node in list(self._graph.nodes):
            if node.op == "call_function":
                with self._graph.inserting_before(node):
                    node.replace_all_uses_with(self._better(node))

    def _better(self, node: fx.Node) -> fx.Node:
        name, value = name_of(node), self._values[node]
        if name in _SHAPE_ONLY or self._constants.issuperset(node.all_input_nodes):
            return self._folded(node)
        if isinstance(value, Tensor) and name:
            if name in _RESHAPES and node.target is not aten.view.dtype:
                return self._reshaped(node.args[0], value.shape)
            if same := self._unchanged_operand(node):
                return same
            if name == "sum" and self._sums_nothing(node):
                return self._reshaped(node.args[0], value.shape)
            if name in ("mm", "bmm") and self._first(node).shape[-1] == 1:
                return self._call(aten.mul.Tensor, *node.args)
            if torch.Tag.pointwise in node.target.tags:  # type: ignore[union-attr]
                return self._before_expansion(node)
        return self._once(node)

    def _folded(self, node: fx.Node) -> fx.Node:
        self._constants.add(node)
        value = self._values[node]
        return self._constant(value) if isinstance(value, Tensor) else node

    def _constant(self, value: Tensor) -> fx.Node:
        self._module.register_buffer(name := f"folded_{len(self._values)}", value.detach())
        node = self._graph.get_attr(name)
        self._values[node] = value
        self._constants.add(node)
        return node

    def _unchanged_operand(self, node: fx.Node) -> fx.Node | None:
        """The operand of a copy, a sum with zero, a product with one, and the like."""
        name, candidates = name_of(node), []
        if name in _COPIES:
            candidates = [node.args[0]]
        elif name in _NEUTRAL and not node.kwargs:
            first, second = node.args
            orders = [(first, second), (second, first)][: 1 + (name in ("add", "mul"))]
            candidates = [kept for kept, other in orders if self._is_all(other, _NEUTRAL[name])]
        result = self._values[node]
        for candidate in candidates:
            if isinstance(candidate, fx.Node):
                value = self._values[candidate]
                if (value.shape, value.dtype) == (result.shape, result.dtype):
                    return candidate
        return None

    def _is_all(self, argument: Any, number: int) -> bool:
        if isinstance(argument, fx.Node):
            return argument in self._constants and bool((self._values[argument] == number).all())
        return argument == number

    def _first(self, node: fx.Node) -> Tensor:
        return self._values[node.all_input_nodes[0]]

    def _sums_nothing(self, node: fx.Node) -> bool:
        given, result = self._first(node), self._values[node]
        return (given.numel(), given.dtype) == (result.numel(), result.dtype)

    def _reshaped(self, source: Any, shape: torch.Size) -> fx.Node:
        if name_of(source) == "reshape":
            source = source.args[0]
        if self._values[source].shape == shape:
            return source
        return self._call(aten.reshape.default, source, list(shape))

    def _before_expansion(self, node: fx.Node) -> fx.Node:
        """An elementwise operation broadcasts for itself, and so need not work on the copies."""

        def narrow(argument: fx.Node) -> Any:
            value = self._values[argument]
            if argument.op == "get_attr" and compact(value).shape != value.shape:
                return self._constant(compact(value))
            # A 0-d tensor would count for less in the choice of the result's dtype.
            source: Any = argument.args[0] if name_of(argument) == "expand" else argument
            return source if self._values[source].ndim else argument

        result = self._call(node.target, *fx.map_arg(node.args, narrow), **node.kwargs)
        shape = self._values[node].shape
        if self._values[result].shape == shape:
            return result
        return self._call(aten.expand.default, result, list(shape))

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._once(self._graph.call_function(function, args, kwargs))
        if node not in self._values:
            values, keywords = fx.map_arg((args, kwargs), self._values.__getitem__)
            self._values[node] = function(*values, **keywords)
        return node

    def _once(self, node: fx.Node) -> fx.Node:
        """An earlier node that does the same, if there is one."""
        return self._seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
