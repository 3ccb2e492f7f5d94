"""Arithmetic on open sizes, against the same on numbers."""

import operator
import random

import pytest

from relayq.graph import sizes

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (sizes.least, min),
    (sizes.most, max),
    (lambda x, y: 3 * x - y // 4, lambda x, y: 3 * x - y // 4),
]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_formula_has_the_values_and_keeps_the_bounds(seed):
    rng, symbol, numbers = random.Random(seed), sizes.Symbol("n", 8, seed % 3, 30), range(seed % 3, 31)
    known = [
        (sizes.of_atom(symbol), list(numbers)),
        *((n, [n] * len(numbers)) for n in rng.sample(range(-5, 25), 2)),
    ]
    for _ in range(8):
        (on_sizes, on_numbers), (x, xs), (y, ys) = (
            rng.choice(OPERATIONS[: 4 + seed % 2]),
            *rng.sample(known, 2),
        )
        size, values = on_sizes(x, y), list(map(on_numbers, xs, ys))
        assert [sizes.at(size, {symbol: n}) for n in numbers] == values
        low, high = sizes.bounds(size)
        assert low <= min(values) <= max(values) <= high
        known.append((size, values))


def test_equal_bent_lines_have_one_form():
    n = sizes.of_atom(sizes.Symbol("n", 8))
    assert 9 + 2 * sizes.most(n - 5, 0) - 2 * sizes.most(5 - n, 0) == 2 * n - 1
