"""Finds, at every level of the prefix tree, the keys and values that several sequences can read in one go."""

from collections import defaultdict

from scaffolding.workers.engine.scheduler.batch import DecodeBatch, SharedSpan
from scaffolding.workers.engine.scheduler.radix_cache import Node
from scaffolding.workers.engine.scheduler.sequence import Sequence

MAX_LEVELS = 8  # shared spans on one sequence's path; anything deeper it reads alone
# A span costs each of its sequences one partial result to write and merge, so it must save more than that.
MIN_LENGTH = 32
MIN_SAVED = 128  # token reads


def group_by_prefix(sequences: list[Sequence], root: Node) -> DecodeBatch:
    residents: defaultdict[Node, list[Sequence]] = defaultdict(list)
    below: dict[Node, list[Node]] = {root: []}  # the part of the tree that these sequences hold
    for sequence in sequences:
        node, child = sequence.node, None
        assert node is not None
        residents[node].append(sequence)
        while node not in below:
            below[node] = [child] if child else []
            assert node.parent is not None
            node, child = node.parent, node
        if child:
            below[node].append(child)

    preorder, stack = [], [root]
    while stack:
        preorder.append(stack.pop())
        stack += reversed(below[preorder[-1]])
    sizes = {node: len(residents.get(node, ())) for node in preorder}
    for node in reversed(preorder):
        if node.parent is not None:
            sizes[node.parent] += sizes[node]

    ordered: list[Sequence] = []
    shared: list[SharedSpan] = []
    covered: dict[Node | None, tuple[int, int]] = {None: (0, 0)}  # up to which position, and by how many spans
    for node in preorder:
        start, levels = covered[node] = covered[node.parent]
        length, size = node.end - start, sizes[node]
        forks_here = node in residents or len(below[node]) > 1  # otherwise the span runs on into the only child
        if forks_here and length >= MIN_LENGTH and (size - 1) * length >= MIN_SAVED and levels < MAX_LEVELS:
            shared.append(SharedSpan(len(ordered), size, start, node.end))
            covered[node] = node.end, levels + 1
        ordered += residents.get(node, ())
    return DecodeBatch(ordered, shared)
