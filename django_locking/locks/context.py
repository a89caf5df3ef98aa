"""The lock blocks that the running code is inside. Tasks and sync_to_async() inherit them."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from django_locking.locks.block import Block

innermost: ContextVar["Block | None"] = ContextVar("django_locking.block", default=None)


def blocks() -> Iterator["Block"]:
    """From the innermost outwards. Some may be over, if this code has outlived them."""
    block = innermost.get()
    while block is not None:
        yield block
        block = block.outer
