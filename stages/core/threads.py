"""An ordered map over a thread pool. Unlike `Executor.map`, it reads only a bounded number of items ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


def map_in_threads(
    function: Callable[[ItemT], ResultT], items: Iterable[ItemT], thread_count: int, prefetch_count: int
) -> Iterator[ResultT]:
    """Yield `function(item)` in order, with up to `prefetch_count` later items already submitted."""
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[ResultT]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
