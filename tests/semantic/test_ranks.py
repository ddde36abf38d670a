"""The rule that joins the ranks' norms, on made-up tables, against one written out in Python."""

import math
import random
from itertools import product
from math import inf, isnan, nan

import pytest
import torch

from fastclip._backends.batch import Grid, Usage
from fastclip._backends.choice import batch_for
from fastclip._backends.ranks import join_in_torch
from fastclip._native import C


def join(target, tables, grid):
    tables = torch.tensor(tables, dtype=torch.float64, device=target.device).flatten()
    if target.name == "torch":
        return join_in_torch(tables, grid)
    return batch_for(C.direct_list([tables], Usage())).join_ranks(grid, False)


def added(rows, order):
    def norm(values):
        if any(map(isnan, values)):
            return nan
        return max(values) if order == inf else math.fsum(x**order for x in values) ** (1 / order)

    raw, clamped, missing, _ = zip(*rows, strict=True)
    return [norm(raw), norm(clamped), sum(missing), 0]


def agreed(replicas):
    lacks = {missing for _, _, missing, _ in replicas}
    of_holders = {missing for raw, _, missing, _ in replicas if raw != 0}
    if any(map(isnan, lacks)) or (0 not in lacks and len(of_holders) > 1):
        missing = nan
    else:
        missing = 0 if 0 in lacks else min(of_holders or lacks)
    return [*added(replicas, inf)[:2], missing, 0]


def expected(tables, grid):
    places = [place[::-1] for place in product(*map(range, grid.sizes[::-1]))]
    rows = []
    for row in range(grid.rows):
        bits, shards = row + 1 if row < grid.sharded_rows else 0, {}
        for place, table in zip(places, tables, strict=True):
            key = tuple(index for dim, index in enumerate(place) if bits >> dim & 1)
            shards.setdefault(key, []).append(table[row])
        rows.append(added([agreed(each) for each in shards.values()], grid.order))
        if len({table[row][3] for table in tables}) > 1:
            rows[-1][2] = nan
    return torch.tensor([*rows, added(rows, grid.order)], dtype=torch.float64)


@pytest.mark.parametrize("order", [2.0, 1.0, inf])
@pytest.mark.parametrize(
    ("sizes", "sharded_rows"),
    [((), 0), ((3,), 1), ((3,), 0), ((2, 3), 3), ((2, 1, 2, 2), 15), ((300,), 1)],
    ids=str,
)
def test_any_table(target, sizes, sharded_rows, order):
    draw, ranks = random.Random(0), math.prod(sizes)
    grid = Grid(sizes, sharded_rows + (1 if ranks > 6 else 3), sharded_rows, order)
    if ranks > 6 and target.examples < 10:  # The interpreter takes the replicas one by one.
        grid = grid._replace(rows=sharded_rows)

    def row(odd):
        raw = draw.choice([0, inf, nan]) if draw.random() < odd / 2 else draw.uniform(1, 9)
        missing = draw.choice([5, 5, 5, 7, 7, nan]) if draw.random() < 4 * odd else 0
        return [raw, raw / 2, missing, 3 + (draw.random() < odd / 8)]

    for odd in (0, 0.1, 0.3) if ranks <= 6 else (1 / ranks,):
        tables = [[row(odd) for _ in range(grid.rows)] for _ in range(ranks)]
        table, norm = join(target, tables, grid)
        want = expected(tables, grid)
        torch.testing.assert_close(table.cpu(), want, rtol=1e-14, atol=0, equal_nan=True)
        torch.testing.assert_close(norm.cpu(), want[-1, 0].float(), equal_nan=True)


@pytest.mark.parametrize(
    ("first", "second", "missing"),
    [
        ([4, 4, 0, 0], [3, 3, 5, 0], 0),
        ([4, 4, 5, 0], [4, 4, 5, 0], 5),
        ([4, 4, 5, 0], [0, 0, 2, 0], 5),
        ([4, 4, 5, 0], [3, 3, 7, 0], nan),
        ([4, 4, 0, 0], [4, 4, nan, 0], nan),
        ([4, 4, 0, 1], [4, 4, 0, 0], nan),
    ],
    ids=["one has all", "both lack one", "one has none", "each lacks one", "earlier", "partial"],
)
def test_two_replicas(target, first, second, missing):
    table, norm = join(target, [first, second], Grid((2,), 1, 0, 2.0))
    assert norm == 4
    assert table[-1].tolist() == pytest.approx([4, 4, missing, 0], nan_ok=True)
