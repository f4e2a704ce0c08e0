"""Working ahead in threads, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice


def prefetched[T, R](work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """`map(work, items)`, with up to two items a thread under way. `Executor.map` would take all the items at once."""
    with ThreadPoolExecutor(threads) as pool:
        remaining = iter(items)
        ahead = deque(pool.submit(work, item) for item in islice(remaining, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(work, item) for item in islice(remaining, 1))
            yield ahead.popleft().result()
