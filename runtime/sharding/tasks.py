"""What runs on the workers: taking a shard in, loading a module, evaluating it, and adding up."""

from __future__ import annotations

import dataclasses
import pickle
import zlib
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError
from gradfuse.compiler.ops.basic import PathError
from gradfuse.compiler.origin import NOWHERE
from gradfuse.compiler.tracing import program, tables, trees
from gradfuse.compiler.tracing.kinds import kind_of
from gradfuse.compiler.tracing.trees import Spec, Tree
from gradfuse.runtime.sharding.failures import Failure
from gradfuse.runtime.variant import Variant


class Schema(NamedTuple):
    """All that the client learns of a shard."""

    tree: Tree
    specs: tuple[Spec, ...]
    checksum: int = 0


@dataclasses.dataclass(eq=False)
class Leaves:
    """A shard's arrays, or the parameters'. Dask does not search a class of ours for keys, as it would a list."""

    items: list[Any]
    form: Schema | None = None  # of a shard that a worker took in, and might take in again

    def __sizeof__(self) -> int:
        return sum(getattr(item, "nbytes", 8) for item in self.items)

    def __dask_tokenize__(self) -> int:
        return id(self)


@dataclasses.dataclass(eq=False)
class Package:
    """The nestings travel with the code, because it knows the objects in its signature by identity."""

    variant: Variant
    params: Tree
    shard: Tree
    has_aux: bool


@dataclasses.dataclass(eq=False)
class Total:
    """The total over some shards, or what went wrong in them."""

    terms: list[Any] = dataclasses.field(default_factory=list)  # the value, the gradient's leaves, and aux's
    aux: Tree | None = None
    misses: dict[int, Failure] = dataclasses.field(default_factory=dict)  # no module takes these shards' paths
    errors: dict[int, Failure] = dataclasses.field(default_factory=dict)
    first: int = 0

    def __sizeof__(self) -> int:
        return sum(getattr(term, "nbytes", 8) for term in self.terms)


def regular(leaf: object) -> Any:
    """The leaf as it lies in memory whether or not it has travelled, since strides and alignment affect rounding."""
    if not isinstance(leaf, np.ndarray) or (leaf.flags.aligned and leaf.flags.forc):
        return leaf
    return leaf.copy("A")


def arguments(shard: object) -> tuple[Any, ...]:
    return tuple(shard) if isinstance(shard, tuple | list) else (shard,)


def take_apart(members: tuple[Any, ...]) -> tuple[list[Any], Schema]:
    leaves, tree = trees.flatten(members)
    specs = []
    for leaf, path in zip(leaves, tree.paths("member ")):
        found = program.leaf_type(leaf, path)
        specs.append(Spec(found.shape, found.dtype, kind_of(leaf)))
    return [regular(leaf) for leaf in leaves], Schema(tree, tuple(specs))


def _require_arrays(leaves: list[Any], tree: Tree) -> None:
    """Anything else would be compiled in, and so would have to go to the client."""
    others = [(path, leaf) for path, leaf in zip(tree.paths("member "), leaves) if tables.is_labelled(leaf)]
    others += [(path, part.cls.value) for path, part in tree.walk("member ") if part.kind == "static"]
    for path, value in others:
        if not isinstance(value, int | str | None):
            raise BadTypeError(
                f"{path} is a {type(value).__name__}, but a shard on a worker holds only numeric arrays, "
                "numbers, strings and None",
                "Convert it to a numeric NumPy array, as .to_numpy() or .toarray() does.",
            )


def take_in(whole: bool, local: Leaves | None, places: tuple[int, ...], *remote: object) -> Leaves:
    """A shard from its members: `remote` go at `places` among the `local` ones."""
    members = list(remote if local is None else local.items)
    for place, member in zip(places, remote):
        members[place] = member
    try:
        leaves, form = take_apart(arguments(members[0]) if whole else tuple(members))
        _require_arrays(leaves, form.tree)
    except GradfuseError as error:
        error.origin = NOWHERE  # rather than a line of Dask's
        raise
    checksum = 0
    for leaf in leaves:
        checksum = zlib.crc32(np.ravel(leaf, "A").view(np.uint8).data, checksum)
    return Leaves(leaves, form._replace(checksum=checksum))


def move(shard: Leaves) -> Leaves:
    return Leaves([regular(leaf) for leaf in shard.items], shard.form)


def describe(*shards: Leaves) -> list[Schema | None]:
    return [shard.form for shard in shards]


def load(pickled: bytes) -> Package:
    module: Package = pickle.loads(pickled)
    return module


def _evaluate(number: int, checksum: int, params: Leaves, shard: Leaves, modules: tuple[Package, ...]) -> Total:
    if shard.form is not None and shard.form.checksum != checksum:
        raise GradfuseError(
            "its worker was lost, and computing it again gave other data",
            "Seed what is random in it, and keep the files that it reads as they are.",
            NOWHERE,
        )
    for module in modules:
        given = module.params.build(map(regular, params.items))
        members = module.shard.build(map(regular, shard.items))
        try:
            value, gradient = module.variant.module.value_and_grad(given, *members)
        except PathError as error:
            miss = Failure.of(error)
            continue
        value, aux = value if module.has_aux else (value, None)
        extras, tree = trees.flatten(aux, numbers=True)
        counts = [np.add(extra, 0) for extra in extras]  # bools are counted
        return Total([value, *trees.flatten(gradient)[0], *counts], tree, first=number)
    return Total(misses={number: miss})


def evaluate(number: int, checksum: int, params: Leaves, shard: Leaves, *modules: Package) -> Total:
    """One shard's term, from the first module that takes its path."""
    try:
        return _evaluate(number, checksum, params, shard, modules)
    except Exception as error:
        return Total(errors={number: Failure.of(error)})


def middle(count: int) -> int:
    """Where the tree splits a run of shards. It alone fixes the order of the sum."""
    return (count + 1) // 2


def add(*parts: Total) -> Total:
    if len(parts) == 1:
        return parts[0]
    half = middle(len(parts))
    left, right = add(*parts[:half]), add(*parts[half:])
    if not left.terms or not right.terms:
        return Total(misses=left.misses | right.misses, errors=left.errors | right.errors)
    if left.aux != right.aux or any(np.shape(a) != np.shape(b) for a, b in zip(left.terms, right.terms)):
        error = ShapeError(
            f"its aux cannot be added to that of shard {left.first}, which has another nesting or shape",
            "Sum aux over the rows inside the function.",
            NOWHERE,
        )
        return Total(errors={right.first: Failure.of(error)})
    with np.errstate(all="ignore"):
        return Total([a + b for a, b in zip(left.terms, right.terms)], left.aux, first=left.first)
