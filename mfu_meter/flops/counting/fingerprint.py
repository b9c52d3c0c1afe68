"""A step's fingerprint: a number that costs nothing to read, and changes when a layer is dropped or a loss added.

It is the number of autograd nodes that the step made, plus a tag for each thing that nodes do not show, such as
a compiled graph or a replay. Autograd numbers each thread's nodes, and a thread's `Offset`
holds the sum of its tags. So a fingerprint is how much `next_node_number() + offset.value` grew over the step.
"""

import itertools
import random
import threading
from collections import defaultdict
from dataclasses import dataclass

from mfu_meter.torch_glue.private import next_node_number

MOST_NODES = 2**20  # more than any step makes, so a larger fingerprint holds a tag
_LARGEST_TAG = 2**28  # so two steps that differ have one fingerprint by a chance of about one in this


@dataclass(slots=True)
class Offset:
    """What is added to one thread's node numbers. Only that thread writes it."""

    value: int = 0
    compiling_since: int | None = None  # the node number at which a compile that is under way began


# By thread. A steady step reads its own through a reference, which is quicker than a `threading.local`.
_offsets: defaultdict[int, Offset] = defaultdict(Offset)
_tags_made = itertools.count()


def thread_offset() -> Offset:
    return _offsets[threading.get_ident()]


def new_tag(of: str | None = None) -> int:
    """The same for the same text, and otherwise unlike any other."""
    return random.Random(next(_tags_made) if of is None else of).randrange(MOST_NODES, _LARGEST_TAG)


def note_compile(has_begun: bool) -> None:
    """Dynamo's tracing makes nodes too, and they are no part of the fingerprint."""
    offset = thread_offset()
    if not has_begun and offset.compiling_since is not None:
        offset.value -= next_node_number() - offset.compiling_since
    offset.compiling_since = next_node_number() if has_begun else None
