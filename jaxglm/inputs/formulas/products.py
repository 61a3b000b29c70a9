"""From the variables' values to the design's columns and their names."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from jaxglm.design.dense import Dense
from jaxglm.design.table import Coded, Table, shared_cells
from jaxglm.inputs.formulas.variables import Variable
from jaxglm.inputs.tables.levels import Codes

# A term's variables by their index, each with whether it leaves a level out. The first varies fastest.
Product = tuple[tuple[int, bool], ...]

# For so few entries, dummies are quicker than the bookkeeping of codes.
_SMALL_DESIGN = 2**16


def width_of(variables: Sequence[Variable], product: Product) -> int:
    return math.prod(variables[i].width(reduced) for i, reduced in product)


def term_names(variables: Sequence[Variable], products: Sequence[Product]) -> tuple[str, ...]:
    names, short = [], [variable.short_name or variable.name for variable in variables]
    stems = [v.short_name if v.short_name and short.count(v.short_name) == 1 else v.name for v in variables]
    for product in products:
        factors = [[stems[i] + label for label in variables[i].column_labels(reduced)] for i, reduced in product]
        names += [":".join(reversed(parts)) for parts in itertools.product(*reversed(factors))]
    return tuple(names)


def design_of(
    variables: Sequence[Variable], products: Sequence[Product], values: Sequence[Any], n: int, keep_codes: bool
) -> Dense | Table:
    """`values` has `Codes` for a categorical variable, and a list of columns for a numeric one."""
    factors = {i: own for i, own in enumerate(values) if isinstance(own, Codes)}
    codes, counts = [own.of_rows for own in factors.values()], [len(own.levels) for own in factors.values()]
    cells, codes = shared_cells(codes, counts) if factors else (None, [])
    by_cell = dict(zip(factors, codes, strict=True))
    start, width = 0, sum(width_of(variables, product) for product in products)
    numbers: dict[int, np.ndarray] = {}
    coded: list[Coded] = []
    for product in products:
        # Each of a variable's columns, or each of its levels, moves a row's entry by a multiple of the stride.
        numeric, categorical, stride = [], [], 1
        for i, reduced in product:
            levels = variables[i].levels
            if levels is None:
                numeric.append([(stride * k, column) for k, column in enumerate(values[i])])
            elif reduced and levels.contrasts is not None:
                by_code = levels.contrasts[factors[i].levels].T
                numeric.append([(stride * k, column.take(factors[i].of_rows)) for k, column in enumerate(by_code)])
            else:
                own = factors[i].levels
                moves = np.where(own == levels.base, width, own - (own > levels.base)) if reduced else own
                categorical.append((stride * moves, by_cell[i]))
            stride *= variables[i].width(reduced)
        for choice in itertools.product(*numeric):
            position, columns = start + sum(move for move, _ in choice), [column for _, column in choice]
            entries = reduce(partial(np.multiply, dtype=np.float64), columns) if columns else None
            if categorical:
                entries = None if entries is None else np.asarray(entries, np.float64)
                coded.append(Coded(_columns_of_cells(categorical, position, width), entries))
            elif entries is not None:
                numbers[position] = entries
        start += stride
    positions = sorted(numbers)
    dense = Dense(_side_by_side([numbers[position] for position in positions], n))
    if not coded:
        return dense
    table = Table(dense, np.array(positions, np.intp), tuple(coded), width, cells)
    return Dense(table.to_array()) if n * width <= _SMALL_DESIGN and not keep_codes else table


def _columns_of_cells(factors: list[tuple[np.ndarray, np.ndarray]], position: int, width: int) -> np.ndarray:
    """Each factor is a move for each code, and the cells' codes. A baseline leads to `width`, which is no column."""
    (moves, codes), *others = factors
    columns = np.minimum(position + moves, width).take(codes)
    for moves, codes in others:
        columns = np.minimum(columns + moves.take(codes), width)
    return columns


def _side_by_side(columns: list[np.ndarray], n: int) -> np.ndarray:
    """Without a copy where they are evenly spaced in one array, as a data frame's floats usually are."""
    if len(columns) > 1 and columns[0].base is not None and columns[0].dtype.kind == "f":
        first, steps = columns[0], set(np.diff([column.ctypes.data for column in columns]).tolist())
        alike = all(c.base is first.base and (c.dtype, c.strides) == (first.dtype, first.strides) for c in columns)
        if alike and len(steps) == 1 and min(steps) > 0:
            return np.lib.stride_tricks.as_strided(first, (n, len(columns)), (*first.strides, *steps), writeable=False)
    single = bool(columns) and all(column.dtype == np.float32 for column in columns)
    return np.array(columns, np.float32 if single else np.float64).reshape(len(columns), n).T
