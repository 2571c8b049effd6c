"""Threads that score the windows of one recording at the same time.

LiteRT, the FFT and the resampler release the GIL. The audio is still read, and the scores decoded,
as one sequence, so the results do not depend on the number of threads.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_threads(
    functions: Sequence[Callable[[_Item], _Result]], items: Iterable[_Item]
) -> Iterator[_Result]:
    """Yield the result of each of `items`, in order, with one thread for each of `functions`.

    The functions must be equivalent. None is called by two threads at once, so each can own an
    interpreter. At most `len(functions)` items are read ahead, and none with one function.
    """
    if len(functions) == 1:
        yield from map(functions[0], items)
        return
    idle_functions: SimpleQueue[Callable[[_Item], _Result]] = SimpleQueue()
    for function in functions:
        idle_functions.put(function)

    def process_item(item: _Item) -> _Result:
        function = idle_functions.get()
        try:
            return function(item)
        finally:
            idle_functions.put(function)

    futures: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(len(functions)) as executor:
        for item in items:
            futures.append(executor.submit(process_item, item))
            if len(futures) > len(functions):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
