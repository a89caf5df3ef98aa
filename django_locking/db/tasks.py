"""Which asyncio task the running code works for."""

import asyncio
from typing import Any

from asgiref.sync import AsyncToSync, SyncToAsync


def in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def has_sync_caller() -> bool:
    """Whether this async code was called through async_to_sync(), perhaps in a transaction."""
    return getattr(AsyncToSync.executors, "current", None) is not None


def calling_task() -> "asyncio.Task[Any] | None":
    """The current task, or the one that called this code through sync_to_async()."""
    if in_event_loop():
        return asyncio.current_task()
    return SyncToAsync.threadlocal.__dict__.get("current_task")
