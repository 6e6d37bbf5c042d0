"""A table of hashed n-grams gives each head a prime number of rows, and the heads lie end to end."""

import itertools
import math
from collections.abc import Iterator, Sequence


def primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(start) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def first_rows(primes: Sequence[int]) -> tuple[int, ...]:
    return (0, *itertools.accumulate(primes[:-1]))
