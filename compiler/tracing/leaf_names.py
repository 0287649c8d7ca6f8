"""Names for the arrays in nested arguments and results, from their keys."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from gradfuse.compiler.tracing.trees import Tree


def _keys(tree: Tree, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if tree.kind == "leaf":
        yield path
    for key, child in zip(tree.keys, tree.children):
        word = str(key) if isinstance(key, str | int) else type(key).__name__
        yield from _keys(child, (*path, *(re.findall(r"\w+", word) if tree.kind == "object" else [word])))


def _endings(path: tuple[str, ...]) -> list[str]:
    return ["_".join(path[start:]) for start in reversed(range(len(path))) if path[start].isidentifier() or not start]


def of_leaves(trees: Sequence[tuple[str, Tree]]) -> list[list[tuple[str, bool]]]:
    """For each leaf of each tree, the shortest end of its path that is its own, and whether its key is a word."""
    paths = [list(_keys(tree, (name,))) for name, tree in trees]
    counts = Counter(ending for own in paths for path in own for ending in _endings(path))

    def name(path: tuple[str, ...]) -> str:
        return next((ending for ending in _endings(path) if counts[ending] == 1), "_".join(path))

    return [[(name(path), path[-1].isidentifier()) for path in own] for own in paths]


def of_results(result: Tree, arguments: Sequence[tuple[Tree, list[str]]]) -> list[str]:
    """A part that is nested like an argument, as in a training step, is that argument anew. "" is for no name."""
    unmatched = [(tree, names) for tree, names in arguments if tree.children and names]

    def names(tree: Tree, key: object) -> list[str]:
        if match := next((pair for pair in unmatched if pair[0] == tree), None):
            unmatched.remove(match)
            return [f"new_{name}" for name in match[1]]
        if tree.kind == "leaf":
            return [key if isinstance(key, str) else ""]
        return [name for key, child in zip(tree.keys, tree.children) for name in names(child, key)]

    return names(result, "")
