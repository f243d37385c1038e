"""Says what follows a norm that has taken in no activation."""

from jax.extend.core import Var, primitives

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Node
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import activation
from jax_cudnn_bn._fuse.unit import Unit


def describe(context: Context, unit: Unit) -> str:
    graph, path = context.graph, matching.after(context.graph, unit)
    value = path.end
    uses = graph.use_count(value) + (unit.norm.copy_dtype is not None)
    functions = list(activation.functions(graph, path))
    if known := next((f for f in functions if f.activation), None):
        # The activation's own uses of its input count as one.
        uses -= sum(atom is value for node in known.nodes for atom in node.eqn.invars) - 1
        if uses == 1:
            shared = "" if known.is_private else ", and a part of it is read elsewhere"
            return f"{known.activation and known.activation.name} follows{shared}"
    elif uses > 1 and (whole := next((f for f in functions if f.is_private and f.nodes[1:]), None)):
        return f"{_name(whole.nodes)} follows, which the kernels do not know"
    if uses != 1:
        return f"the value is used {uses} times" if uses else "the value is never used"
    if graph.is_output(value):
        return "the value leaves the function or loop body"
    return _reader(context, unit, graph.readers(value)[0], value)


def _name(nodes: tuple[Node, ...]) -> str:
    origins = {node.origin for node in nodes}
    if len(origins) == 1 and nodes[0].origin:
        return nodes[0].origin
    return f"a function of {', '.join(dict.fromkeys(node.name for node in nodes))}"


def _reader(context: Context, unit: Unit, node: Node, value: Var) -> str:
    eqn, owner = node.eqn, context.owners.get(node)
    if owner and owner.norm.has_residual and owner.operands["residual"].sources[0] is value:
        return "the value is another norm's residual"
    if "unit" in eqn.params:
        return "another norm follows"
    if views.is_cast(node):
        return "the value is rounded to a narrower type on the way"
    if eqn.primitive is primitives.add_p and unit.norm.has_residual:
        return "a second add follows"
    if eqn.primitive is primitives.max_p:
        return "maximum follows, whose gradient at zero differs from jax.nn.relu's"
    if body := _compat.custom_jvp_body(eqn):
        name = node.origin or _compat.function_name(body)
        return f"{name} follows, which has its own custom derivative"
    return f"{eqn.params.get('name', node.name)} follows"
