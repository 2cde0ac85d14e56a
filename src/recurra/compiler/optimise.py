"""Graph passes that every back end profits from."""

from recurra.compiler import graph
from recurra.compiler.geometry import Window
from recurra.compiler.graph import ELEMENTWISE, Node
from recurra.compiler.sleeping import defer_masks
from recurra.compiler.step_graph import SHARED, TOTAL, Output, StepGraph


def optimise(step: StepGraph) -> StepGraph:
    return defer_masks(push_views(choose_products(step)))


def choose_products(step: StepGraph) -> StepGraph:
    """A matmul with a shared weight becomes a product, and one between rows' own values becomes loops.

    A matmul that is only summed into a total stays: over many rows and steps it is a large product too.
    """
    mapped = graph.rewrite(step.roots, lambda node, args: _resolved(graph.rebuild(node, args)))

    def choose(output: Output) -> Output:
        name, node = output
        if name.kind == TOTAL and node.op == "matmul" and min(node.detail.m, node.detail.n) > 1:
            return Output(name, graph.rebuild(node, [mapped[arg] for arg in node.args]))
        return Output(name, mapped[node])

    return step._replace(forward=tuple(map(choose, step.forward)), backward=tuple(map(choose, step.backward)))


def push_views(step: StepGraph) -> StepGraph:
    """Turns slices of an elementwise result into results of slices, so that gates fuse with their use."""
    nodes, roots = graph.ordered(step.roots), set(step.roots)
    users = graph.users_of(nodes)
    dissolved: set[Node] = set()
    for node in reversed(nodes):
        is_only_sliced = all(user in dissolved or _is_slice(user) for user in users[node])
        if node.op in ELEMENTWISE and node not in roots and is_only_sliced:
            dissolved.add(node)
    mapped: dict[Node, Node] = {}
    sliced: dict[tuple[Node, Window], Node] = {}

    def take(node: Node, window: Window) -> Node:
        if node not in dissolved:
            return graph.view(mapped[node], window)
        if (node, window) not in sliced:
            args = [take(arg, window) for arg in node.args]
            sliced[node, window] = graph.make(node.op, args, window.shape, node.dtype, node.detail)
        return sliced[node, window]

    for node in nodes:
        if node.op == "view":
            mapped[node] = take(node.args[0], node.detail)
        elif node not in dissolved:
            mapped[node] = graph.rebuild(node, [mapped[arg] for arg in node.args])
    return step.mapped(mapped)


def is_shared_weight(node: Node) -> bool:
    source = graph.source_of(node)[0]
    return source.op == "input" and source.detail.kind == SHARED


def _is_slice(node: Node) -> bool:
    strides = node.detail.strides if node.op == "view" else (0,)
    return all(stride > 0 for stride in strides) and list(strides) == sorted(strides, reverse=True)


def _resolved(node: Node) -> Node:
    if node.op != "matmul":
        return node
    (left, right), (groups, m, k, n) = node.args, node.detail
    if k > 1 and n > 1 and is_shared_weight(right):
        return graph.product(left, right, node.detail)
    if k > 1 and m > 1 and is_shared_weight(left):
        turned = graph.transposed_matmul(node)
        return graph.permute(
            graph.product(turned.args[0], turned.args[1], turned.detail), (groups, n, m), (0, 2, 1)
        )
    shape = groups, m, k, n
    left = graph.view(left, Window.dense((groups, m, k, 1)).broadcast(shape))
    right = graph.view(right, Window.dense((groups, 1, k, n)).broadcast(shape))
    return graph.reduce("add", left * right, shape, {2})
