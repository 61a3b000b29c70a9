"""From the variables' values to the design's columns and their names."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from jaxglm.design.base import Design
from jaxglm.design.dense import Dense
from jaxglm.design.table import Coded, Table, shared_cells
from jaxglm.inputs.formulas.variables import Variable
from jaxglm.inputs.tables.levels import Levels

# A term's variables by their index, each with whether it leaves a level out. The first varies fastest.
Product = tuple[tuple[int, bool], ...]

# For so few entries, dummies are quicker than the bookkeeping of codes.
_SMALL_DESIGN = 2**16


def full_rank_products(terms: Sequence[Product], intercept: bool) -> list[list[Product]]:
    """Each term as products that add only what the terms before it do not span, as in patsy and formulaic.

    In `terms`, each variable comes with whether it may leave a level out.
    """
    spanned, result = {frozenset[tuple[int, bool]]()} if intercept else set(), []
    for term in terms:
        # All the levels of a variable span its reduced columns and a constant.
        choices = itertools.product(*([(part,), ()] if part[1] else [(part,)] for part in term))
        found: dict[frozenset[tuple[int, bool]], tuple[int, Product]] = {}
        for rank, product in enumerate(sorted((sum(choice, ()) for choice in choices), key=len)):
            if frozenset(product) in spanned:
                continue
            spanned.add(frozenset(product))
            while lesser := {
                part: rest for part in product if part[1] and (rest := frozenset(product) - {part}) in found
            }:
                filled = min(lesser, key=lambda part: found[lesser[part]])
                del found[lesser[filled]]
                product = tuple((part[0], False) if part == filled else part for part in product)
            found[frozenset(product)] = rank, product
        result.append([product for _, product in found.values()])
    return result


def width_of(variables: Sequence[Variable], product: Product) -> int:
    """A factor that keeps every level may have too many to spell out for a count."""
    parts = ((variables[i], reduced) for i, reduced in product)
    return math.prod(len(v.levels.values if v.levels and not reduced else _labels(v, reduced)) for v, reduced in parts)


def term_names(variables: Sequence[Variable], products: Sequence[Product]) -> tuple[str, ...]:
    names, short = [], [variable.short_name or variable.name for variable in variables]
    stems = [v.short_name if v.short_name and short.count(v.short_name) == 1 else v.name for v in variables]
    for product in products:
        factors = [[stems[i] + label for label in _labels(variables[i], reduced)] for i, reduced in product]
        names += [":".join(reversed(parts)) for parts in itertools.product(*reversed(factors))]
    return tuple(names)


def _labels(variable: Variable, reduced: bool) -> Sequence[str]:
    return variable.labels if variable.levels is None else variable.levels.labels(reduced)


def design_of(
    variables: Sequence[Variable], products: Sequence[Product], values: Sequence[Any], n: int, keep_codes: bool
) -> Design:
    """`values` has codes for a categorical variable, and a list of columns for a numeric one."""
    counts = {i: len(variable.levels.values) for i, variable in enumerate(variables) if variable.levels is not None}
    cells, by_cell = shared_cells([values[i] for i in counts], list(counts.values())) if counts else (None, [])
    codes = dict(zip(counts, by_cell, strict=True))
    numbers: dict[int, np.ndarray] = {}
    entries: list[tuple[np.ndarray, np.ndarray | None]] = []
    width = 0
    for product in products:
        numeric, shifts, stride = [], [], 1
        for i, reduced in product:
            levels = variables[i].levels
            if levels is None or (reduced and levels.contrasts is not None):
                columns = values[i] if levels is None else list(levels.contrasts.T[:, values[i]])  # type: ignore[union-attr]
                numeric.append([(stride * k, column) for k, column in enumerate(columns)])
                stride *= len(columns)
            else:
                shifts.append(_level_shifts(counts[i], levels.base if reduced else None, stride).take(codes[i]))
                stride *= counts[i] - reduced
        for choice in itertools.product(*numeric):
            position = width + sum(shift for shift, _ in choice)
            factor = (
                reduce(partial(np.multiply, dtype=np.float64), (column for _, column in choice)) if choice else None
            )
            if shifts:
                factor = None if factor is None else np.asarray(factor, np.float64)
                entries.append((position + reduce(np.add, shifts), factor))
            elif factor is not None:
                numbers[position] = factor
        width += stride
    positions = sorted(numbers)
    dense = Dense(_side_by_side([numbers[position] for position in positions], n))
    if not entries:
        return dense
    coded = tuple(Coded(np.minimum(columns, width), factor) for columns, factor in entries)
    table = Table(dense, np.array(positions, np.intp), coded, width, cells)
    return Dense(table.to_array()) if math.prod(table.shape) <= _SMALL_DESIGN and not keep_codes else table


def averaged_design(
    variables: Sequence[Variable], products: Sequence[Product], values: Sequence[Any], n: int
) -> Design:
    """`design_of`, where the code after a variable's last stands for the average of its levels."""
    from scipy import sparse

    from jaxglm.design.sparse import sparse_design

    def coding(variable: Variable, reduced: bool) -> Any:
        return sparse.eye_array(len(variable.labels)) if variable.levels is None else variable.levels.coding(reduced)

    extended = [v if v.levels is None else replace(v, levels=Levels((*v.levels.values, None))) for v in variables]
    table: Any = design_of(extended, [tuple((i, False) for i, _ in p) for p in products], values, n, keep_codes=True)
    blocks = [reduce(sparse.kron, [coding(variables[i], reduced) for i, reduced in p[::-1]]) for p in products]
    return sparse_design(table.matrix @ sparse.block_diag(blocks, format="csr"))


def _level_shifts(count: int, base: int | None, stride: int) -> np.ndarray:
    """How far each level moves a row's entry. The base level moves it beyond every column."""
    levels = np.arange(count)
    return levels * stride if base is None else np.where(levels == base, 2**40, (levels - (levels > base)) * stride)


def _side_by_side(columns: list[np.ndarray], n: int) -> np.ndarray:
    """Without a copy where they are evenly spaced in one array, as a data frame's floats usually are."""
    if len(columns) > 1 and columns[0].base is not None and columns[0].dtype.kind == "f":
        first, steps = columns[0], set(np.diff([column.ctypes.data for column in columns]).tolist())
        alike = all(c.base is first.base and (c.dtype, c.strides) == (first.dtype, first.strides) for c in columns)
        if alike and len(steps) == 1 and min(steps) > 0:
            return np.lib.stride_tricks.as_strided(first, (n, len(columns)), (*first.strides, *steps), writeable=False)
    single = bool(columns) and all(column.dtype == np.float32 for column in columns)
    array = np.empty((n, len(columns)), np.float32 if single else np.float64, order="F")
    for index, column in enumerate(columns):
        array[:, index] = column
    return array
