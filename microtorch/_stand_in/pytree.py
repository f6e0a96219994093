"""`torch.utils._pytree`: nested containers as a list of leaves and a description from which to nest them again."""

from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from microtorch._transforms import trees

# Names for annotations, which libraries import.
PyTree = Context = KeyEntry = KeyPath = DumpableContext = FlattenFunc = UnflattenFunc = Any
Test = Callable[[Any], bool] | None


@dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclass(frozen=True)
class MappingKey:
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"


class NodeDef(NamedTuple):
    type: Any
    flatten_fn: Callable[[Any], tuple[Any, Any]]  # gives the children and a context
    unflatten_fn: Callable[[Any, Any], Any]
    flatten_with_keys_fn: Callable[[Any], Any] | None = None


def _dict_flatten(tree: Any) -> tuple[list[Any], Any]:
    return list(tree.values()), list(tree)


def _dict_flatten_with_keys(tree: Any) -> tuple[list[Any], Any]:
    return [(MappingKey(key), value) for key, value in tree.items()], list(tree)


def _dict_unflatten(values: Iterable[Any], context: Any) -> dict[Any, Any]:
    return dict(zip(context, values))


SUPPORTED_NODES = {
    node[0]: NodeDef(*node)  # type: ignore[arg-type]
    for node in [
        (tuple, lambda x: (list(x), None), lambda items, _: tuple(items)),
        (list, lambda x: (list(x), None), lambda items, _: list(items)),
        (deque, lambda x: (list(x), x.maxlen), deque),
        (namedtuple, lambda x: (list(x), type(x)), lambda items, kind: kind(*items)),
        (dict, _dict_flatten, _dict_unflatten),
        (OrderedDict, _dict_flatten, lambda items, keys: OrderedDict(zip(keys, items))),
        (
            defaultdict,
            lambda x: (list(x.values()), [x.default_factory, list(x)]),
            lambda items, context: defaultdict(context[0], zip(context[1], items)),
        ),
    ]
}


def register_pytree_node(
    cls: type, flatten_fn: Any, unflatten_fn: Any, *, flatten_with_keys_fn: Any = None, **for_export: Any
) -> None:
    """Make a class a container, here and for the function transforms."""
    if cls in SUPPORTED_NODES:
        raise ValueError(f"register_pytree_node: {cls} is already registered")
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn, flatten_with_keys_fn)
    trees.REGISTERED[cls] = flatten_fn, unflatten_fn


_register_pytree_node = register_pytree_node


def _get_node_type(tree: Any) -> Any:
    is_named = isinstance(tree, tuple) and hasattr(tree, "_fields") and type(tree) not in SUPPORTED_NODES
    return namedtuple if is_named else type(tree)


def tree_is_leaf(tree: Any, is_leaf: Test = None) -> bool:
    return bool(is_leaf and is_leaf(tree)) or _get_node_type(tree) not in SUPPORTED_NODES


@dataclass(unsafe_hash=True)
class TreeSpec:
    """A tree without its leaves. That of a leaf has no type."""

    type: Any = None
    context: Any = field(default=None, hash=False)
    children_specs: list["TreeSpec"] = field(default_factory=list, hash=False)

    @cached_property
    def num_leaves(self) -> int:
        return 1 if self.is_leaf() else sum(child.num_leaves for child in self.children_specs)

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list["TreeSpec"]:
        return list(self.children_specs)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        if len(leaves := list(leaves)) != self.num_leaves:
            raise ValueError(f"tree_unflatten: expected {self.num_leaves} leaves, got {len(leaves)}")
        return self._filled(iter(leaves))

    def _filled(self, leaves: Iterator[Any]) -> Any:
        if self.is_leaf():
            return next(leaves)
        children = [child._filled(leaves) for child in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self.context)

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """What another tree has in the places of these leaves. Dictionaries match by key."""
        if self.is_leaf():
            return [tree]
        kind, keys = _get_node_type(tree), self.context[1] if self.type is defaultdict else self.context
        children: Any
        if {kind, self.type} <= {dict, OrderedDict, defaultdict} and tree.keys() == set(keys):
            children, context = [tree[key] for key in keys], self.context
        else:
            children, context = SUPPORTED_NODES[kind].flatten_fn(tree) if kind is self.type else (None, None)
        if children is None or len(children) != len(self.children_specs) or context != self.context:
            raise ValueError(f"tree_map: the trees differ, at a {type(tree).__name__} that does not match {self}")
        return [leaf for spec, child in zip(self.children_specs, children) for leaf in spec.flatten_up_to(child)]


class LeafSpec(TreeSpec):
    """The description of a leaf."""


treespec_leaf = LeafSpec


def tree_flatten(tree: Any, is_leaf: Test = None) -> tuple[list[Any], TreeSpec]:
    if tree_is_leaf(tree, is_leaf):
        return [tree], LeafSpec()
    children, context = SUPPORTED_NODES[kind := _get_node_type(tree)].flatten_fn(tree)
    parts = [tree_flatten(child, is_leaf) for child in children]
    return [leaf for leaves, _ in parts for leaf in leaves], TreeSpec(kind, context, [spec for _, spec in parts])


def _with_paths(path: tuple[Any, ...], tree: Any, is_leaf: Test) -> list[tuple[Any, Any]]:
    if tree_is_leaf(tree, is_leaf):
        return [(path, tree)]
    node = SUPPORTED_NODES[_get_node_type(tree)]
    if node.flatten_with_keys_fn is not None:
        pairs = node.flatten_with_keys_fn(tree)[0]
    elif node.type in trees.REGISTERED:
        raise ValueError(f"tree_flatten_with_path: {node.type} was registered without a flatten_with_keys_fn")
    else:
        keys: Any = map(MappingKey, tree) if isinstance(tree, dict) else map(SequenceKey, range(len(tree)))
        pairs = zip(map(GetAttrKey, tree._fields) if node.type is namedtuple else keys, node.flatten_fn(tree)[0])
    return [found for key, child in pairs for found in _with_paths((*path, key), child, is_leaf)]


def tree_flatten_with_path(tree: Any, is_leaf: Test = None) -> tuple[list[tuple[Any, Any]], TreeSpec]:
    return _with_paths((), tree, is_leaf), tree_structure(tree, is_leaf)


def keystr(kp: Iterable[Any]) -> str:
    return "".join(map(str, kp))


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    return treespec.unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: Test = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: Any, is_leaf: Test = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: Test = None) -> Any:
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)))


def tree_map_(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: Test = None) -> Any:
    tree_map(func, tree, *rests, is_leaf=is_leaf)
    return tree


def tree_map_only(kinds: Any, /, func: Callable[[Any], Any], tree: Any, is_leaf: Test = None) -> Any:
    """Map the leaves of these types, or those that pass this test."""
    test = kinds if callable(kinds) and not isinstance(kinds, type) else lambda x: isinstance(x, kinds)
    return tree_map(lambda x: func(x) if test(x) else x, tree, is_leaf=is_leaf)


def tree_all(pred: Callable[[Any], bool], tree: Any, is_leaf: Test = None) -> bool:
    return all(map(pred, tree_leaves(tree, is_leaf)))


def tree_any(pred: Callable[[Any], bool], tree: Any, is_leaf: Test = None) -> bool:
    return any(map(pred, tree_leaves(tree, is_leaf)))
