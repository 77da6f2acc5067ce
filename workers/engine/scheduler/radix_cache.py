"""Which token's keys and values sit in which page of the KV memory. Bookkeeping only: no tensors.

A page holds one token, and we call it a slot. So sequences share exactly the tokens that they have in common, and
forking never copies a partly filled page.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import eq, indexOf

import numpy as np
from numpy.typing import NDArray

from scaffolding.workers.common.token_array import Tokens, token_array
from scaffolding.workers.engine.scheduler.allocator import SlotAllocator

Ints = NDArray[np.int32]

SCRATCH_SLOT = 0  # never handed out: padding reads and writes it
# Free slots are kept between one and two times this share of the idle ones. If each were reused as soon as it is
# evicted, none would ever be free beside its neighbours, and every prompt would end up scattered.
_RESERVE = 1 / 16


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens in the prefix tree. A node keeps its identity and its `end` when the tree splits above it."""

    parent: "Node | None" = field(repr=False)
    tokens: Tokens
    slots: Ints
    end: int  # tokens from the root to the end of this node
    key: Hashable  # in its parent's `children`
    ref_count: int = 0  # holds on this node or below it
    children: dict[Hashable, "Node"] = field(default_factory=dict, repr=False)

    def key_below(self, token: int, namespace: Hashable) -> Hashable:
        """Sequences in different namespaces part at the root, and so share nothing."""
        return token if self.parent else (namespace, token)

    def lineage(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def path_slots(self) -> Ints:
        return np.concatenate([node.slots for node in self.lineage()][::-1] or [self.slots])


class RadixCache:
    """Every slot is free, in the tree, or owned by whoever allocated it.

    `match` and `extend` return a held node. Its whole path stays in memory until it is given to `release`. Paths that
    nobody holds stay too, until `allocate` runs short of free slots.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = Node(None, token_array(), np.empty(0, np.int32), 0, None)
        self._free = SlotAllocator(np.arange(SCRATCH_SLOT + 1, capacity + 1, dtype=np.int32))
        # Least recently used first. A release goes from leaf to root, so the first of these is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._idle_count = 0

    @property
    def available(self) -> int:
        return len(self._free) + self._idle_count

    def allocate(self, count: int, in_a_row: bool = False) -> Ints:
        """`in_a_row` is a wish, which holds as far as the free slots allow."""
        assert count <= self.available
        reserve = int(self._idle_count * _RESERVE)
        if len(self._free.arranged) < count + reserve:
            wanted = min(count + 2 * reserve, self.available)
            while len(self._free) < wanted:
                self._evict(wanted - len(self._free))
            self._free.arrange()
        return self._free.take(count, in_a_row)

    def match(self, tokens: Tokens, stop: int, namespace: Hashable = None) -> Node:
        """Hold the longest cached prefix of `tokens[:stop]`."""
        return self._descend(self.root, tokens, stop, namespace)

    def _descend(self, node: Node, tokens: Tokens, stop: int, namespace: Hashable) -> Node:
        """Move a hold on `node` down, as far as `tokens[:stop]` are cached."""
        while node.end < stop and (child := node.children.get(node.key_below(tokens[node.end], namespace))):
            wanted = tokens[node.end : min(child.end, stop)]
            node = child if wanted == child.tokens else self._split(child, _common_length(child.tokens, wanted))
            if node is child and not node.ref_count:  # `_split` has accounted for the part that it cuts off
                del self._idle[node]
                self._idle_count -= len(node.tokens)
            node.ref_count += 1
            if node is not child:
                break
        return node

    def extend(self, node: Node, tokens: Tokens, slots: Ints, namespace: Hashable = None) -> Node:
        """Hang new tokens below a node from `match`. The hold moves to the new node, and the slots to the tree."""
        key = node.key_below(tokens[0], namespace)
        assert key not in node.children
        child = node.children[key] = Node(node, tokens, slots, node.end + len(tokens), key, ref_count=1)
        return child

    def release(self, node: Node) -> None:
        for held in node.lineage():
            held.ref_count -= 1
            if not held.ref_count:
                self._idle[held] = None
                self._idle_count += len(held.tokens)

    def store(self, node: Node, tokens: Tokens, slots: Ints, namespace: Hashable = None) -> None:
        """Release `node`, and keep for later the tokens that were computed after it into `slots`."""
        stop = node.end + len(slots)
        known = self._descend(node, tokens, stop, namespace)
        repeated = known.end - node.end  # a sibling that drew the same tokens got here first
        self._free.give_back(slots[:repeated])
        if known.end < stop:
            known = self.extend(known, tokens[known.end : stop], slots[repeated:], namespace)
        self.release(known)

    def audit(self, held: list[Node], owned: list[int]) -> None:
        """Check every invariant, given all holds and all slots that are outside the cache."""
        nodes = list(self.root.children.values())
        for node in nodes:
            nodes.extend(node.children.values())
        slots = np.concatenate([self._free.all(), owned, *(node.slots for node in nodes)])
        assert np.array_equal(np.sort(slots), np.arange(1, self.capacity + 1)), "a slot is lost or doubled"
        ref_count = dict.fromkeys(nodes, 0)
        for node in (ancestor for hold in held for ancestor in hold.lineage()):
            ref_count[node] += 1
        assert all(node.ref_count == count for node, count in ref_count.items()), "a reference count is wrong"
        assert set(self._idle) == {node for node in nodes if not node.ref_count}
        assert self._idle_count == sum(len(node.tokens) for node in self._idle)

    def _split(self, node: Node, length: int) -> Node:
        """Cut the first `length` tokens of `node` off into a new parent, which the caller is about to hold."""
        assert node.parent is not None
        end = node.end - len(node.tokens) + length
        upper = Node(node.parent, node.tokens[:length], node.slots[:length], end, node.key, node.ref_count)
        node.parent.children[upper.key] = upper
        node.parent, node.tokens, node.slots = upper, node.tokens[length:], node.slots[length:]
        node.key = node.tokens[0]
        upper.children[node.key] = node
        if not node.ref_count:
            self._idle_count -= length
        return upper

    def _evict(self, wanted: int) -> None:
        """Take up to `wanted` slots from the tail of the oldest leaf. What is left of it can still be matched."""
        leaf = next(iter(self._idle))
        assert leaf.parent is not None and not leaf.children
        count = min(wanted, len(leaf.tokens))
        self._free.give_back(leaf.slots[-count:])
        self._idle_count -= count
        if count == len(leaf.tokens):
            del self._idle[leaf], leaf.parent.children[leaf.key]
        else:
            del leaf.tokens[-count:]
            leaf.slots, leaf.end = leaf.slots[:-count], leaf.end - count


def _common_length(ours: Tokens, theirs: Tokens) -> int:
    """`theirs` is no longer than `ours`."""
    if theirs == ours[: len(theirs)]:
        return len(theirs)
    return indexOf(map(eq, ours, theirs), False)
