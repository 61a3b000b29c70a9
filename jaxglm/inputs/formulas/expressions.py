"""The Python inside a formula: what its names mean, how it runs, and which of it may be stored."""

import ast
import builtins
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache, reduce
from numbers import Integral
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from jaxglm.errors import InputError, unknown

_NUMPY = (
    *("abs", "sign", "sqrt", "cbrt", "square", "power", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "tanh", "arcsin", "arctan", "arcsinh", "floor", "ceil", "round"),
    *("minimum", "maximum", "clip", "where", "isin"),
)
_SPLINES = ("bs", "ns", "cr", "cs", "cc")
_TRANSFORMS = ("I", "center", "scale", "standardize", "poly", "cut", *_SPLINES)
FUNCTIONS = ("C", *_TRANSFORMS, *_NUMPY)
_CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
_CONTRAST_NAMES = (*_CONTRASTS, *(f"contr.{name.lower()}" for name in _CONTRASTS), "contr.SAS")
_STORABLE_FUNCTIONS = {*_NUMPY, *(f"np.{name}" for name in _NUMPY), *_TRANSFORMS, *_CONTRAST_NAMES}
_STORABLE_SYNTAX = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.Constant, ast.List, ast.Tuple, ast.Load),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.USub, ast.UAdd),
    *(ast.BitAnd, ast.BitOr, ast.Invert, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
# NumPy's `out=` would write into the data, and `_state=` is the transforms' own.
_STORABLE_KEYWORDS = {
    *("df", "degree", "knots", "include_intercept", "lower_bound", "upper_bound", "extrapolation", "constraints"),
    *("raw", "center", "scale", "rescale", "ddof", "decimals", "a_min", "a_max", "min", "max"),
    *("contrasts", "levels", "reference", "base", "reverse", "backward", "scores"),
    *("breaks", "labels", "right", "include_lowest"),
}
_FROM_R = {
    "offset": "Name the column in offset= or exposure= instead.",
    "cbind": "Put the successes on the left, and name the column of trials in trials=.",
    "factor": "Write C(column).",
    "c": "Write a list, as in [0, 20, 50].",
}
STRING_OR_BACKTICKS = re.compile(r"""((?:\b[rR])?(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'))|`([^`]*)`""")
# A string, the name in Q("name") or backticks, or a name that is neither called nor a keyword's.
_WORD = re.compile(r"""\bQ\(["'](.*?)["']\)|"[^"]*"|'[^']*'|`([^`]*)`|\b([^\W\d][\w.]*+)(?!\s*(?:\(|=(?!=)))""")
_COLUMN = "_column_"
_MOST_BASIS_COLUMNS = 1000


class Expression(NamedTuple):
    """The columns appear as `_column_0`, `_column_1`, ..."""

    body: ast.expr  # without the C(...) around it
    coding: ast.Call | None  # that C(...), without its first argument
    columns: tuple[str, ...]
    code: CodeType

    @property
    def parts(self) -> list[ast.expr]:
        coding = [] if self.coding is None else [*self.coding.args, *(word.value for word in self.coding.keywords)]
        return [self.body, *coding]

    @property
    def short_name(self) -> str:
        """A spline without its options, as in bs(age), or else nothing."""
        match self.body:
            case ast.Call(ast.Name(function), [argument, *_]) if function in _SPLINES:
                return f"{function}({self.shown(argument)})"
        return ""

    def shown(self, node: ast.AST) -> str:
        """A part of it as text, with the columns' own names."""
        return re.sub(rf"{_COLUMN}(\d+)", lambda match: self.columns[int(match[1])], ast.unparse(node))

    def nodes(self) -> Iterator[ast.AST]:
        return (node for part in self.parts for node in ast.walk(part))


@lru_cache(maxsize=1024)
def expression_of(text: str, available: tuple[str, ...]) -> Expression:
    """Parse without running anything. A column is `name`, `dotted.name`, in backticks, or Q("name")."""
    source = STRING_OR_BACKTICKS.sub(lambda match: match[1] or f" Q({match[2]!r})", text).strip()
    finder = _ColumnFinder(available)
    try:
        body, coding = finder.visit(ast.parse(source, mode="eval").body), None
        if isinstance(call := body, ast.Call) and _dotted(call.func) == "C" and call.args:
            body, coding = call.args[0], ast.Call(call.func, call.args[1:], call.keywords)
        return Expression(body, coding, tuple(finder.found), _compiled(body))
    except (SyntaxError, RecursionError) as error:
        raise InputError(f"Cannot read {text!r} in the formula: {error}.") from None


class _ColumnFinder(ast.NodeTransformer):
    def __init__(self, available: Sequence[str]) -> None:
        self.available = available
        normal = {unicodedata.normalize("NFKC", name): name for name in available}  # as Python reads them
        self.by_identifier = normal | {name: name for name in available}
        self.found: dict[str, int] = {}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                if name not in self.available:
                    raise unknown("column", name, self.available)
                return self._column(name)
        if not isinstance(node.func, ast.Name):  # a column named `scale` does not hide the function
            node.func = self.visit(node.func)
        node.args, node.keywords = list(map(self.visit, node.args)), list(map(self.visit, node.keywords))
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        name = _dotted(node)
        if name in self.by_identifier:
            return self._column(self.by_identifier[name])
        if name.startswith(_COLUMN):
            raise unknown("column", name, self.available)
        return super().generic_visit(node)

    def _column(self, name: str) -> ast.Name:
        return ast.Name(f"{_COLUMN}{self.found.setdefault(name, len(self.found))}", ast.Load())


def _dotted(node: ast.AST) -> str:
    """`a.b.c` as text, or "" for anything but a name."""
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _compiled(tree: ast.expr) -> CodeType:
    """Each call f(...) becomes _call(its number, f, ...), which hands a transform its own state."""
    copy = ast.parse(ast.unparse(tree), mode="eval")
    for number, call in enumerate([node for node in ast.walk(copy) if isinstance(node, ast.Call)]):
        call.func, call.args = ast.Name("_call", ast.Load()), [ast.Constant(number), call.func, *call.args]
    for node in list(ast.walk(copy)):
        if isinstance(getattr(node, "op", None), ast.Add | ast.Sub | ast.USub):
            side = "left" if isinstance(node, ast.BinOp) else "operand"
            setattr(node, side, ast.Call(ast.Name("_counted", ast.Load()), [getattr(node, side)], []))
    return compile(ast.fix_missing_locations(copy), "<formula>", "eval")


def _counted(value: Any) -> Any:
    """Booleans count as 0 and 1. To pandas, the sum of two is their "or", and minus means "not"."""
    return value.astype(np.int64) if getattr(value, "dtype", None) == np.bool_ else value


@cache
def _vocabulary() -> dict[str, Any]:
    from jaxglm.inputs.formulas.transforms import TRANSFORMS, cut, ns

    known = {**TRANSFORMS, "ns": ns, "cut": cut}
    transforms = {name: known[name] for name in (*_TRANSFORMS, *_CONTRASTS, "contr")}
    return {"np": np, "Inf": np.inf, **{name: getattr(np, name) for name in _NUMPY}, **transforms}


def _callers_scope() -> dict[str, Any]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("jaxglm", "contextlib"):
        frame = frame.f_back
    return {} if frame is None else {**frame.f_globals, **frame.f_locals}


def column_words(text: str, n_rows: int) -> list[str]:
    """The names in an expression that can only mean a column: no function or constant of the caller's has them."""
    scope = _callers_scope() | dict.fromkeys((*_CONTRASTS, "np", "Inf"))
    found = _WORD.findall(text)
    return [q or quoted or word for q, quoted, word in found if word not in scope or _has_rows(scope[word], n_rows)]


def callers_names(expression: Expression, available: Collection[str], n_rows: int) -> dict[str, Any]:
    """The functions and constants that the expression takes from the code that called jaxglm."""
    scope = vars(builtins) | _callers_scope()
    nodes = list(expression.nodes())
    called = {_dotted(node.func) for node in nodes if isinstance(node, ast.Call)}
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = [node.id for node in nodes if isinstance(node, ast.Name) and not node.id.startswith(_COLUMN)]
    found = {}
    for name in names:
        is_ours = name in _vocabulary()
        if name in bound or (is_ours and expression.columns):
            continue
        if name in called and not is_ours and not callable(scope.get(name)):
            if name == "C":
                raise InputError("C(...) goes around a whole factor, with its column first, as in C(round(x), Sum).")
            if name in _FROM_R:
                raise InputError(f"A formula has no {name}(...). {_FROM_R[name]}")
            raise unknown("function", name, FUNCTIONS)
        is_value = name not in called and name not in ("np", "contr")
        if is_value and (name not in scope or _has_rows(scope[name], n_rows) or not expression.columns):
            raise unknown("column", name, available)
        if name in scope and not is_ours:
            found[name] = scope[name]
    return found


def _has_rows(value: Any, n_rows: int) -> bool:
    """A variable with a value for each row is no constant: new data could not supply it."""
    return getattr(value, "shape", None) == (n_rows,)


def evaluate(
    text: str,
    code: CodeType,
    columns: Sequence[Any],
    names: Mapping[str, Any],
    states: dict[str, dict[str, Any]],
    only_learn: bool = False,
) -> Any:
    """Transforms such as `scale` keep in `states` what they learn, and use what is there already.

    `only_learn` is for an expression that is a call: it spares forming the values of that outermost transform.
    """

    def call(number: int, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if not _is_stateful(function):
            return function(*arguments, **options)
        state = states.setdefault(str(number), {})
        if not state and any(function is _vocabulary()[name] for name in ("poly", "cut", *_SPLINES)):
            _require_narrow(text, [*arguments[1:2], *map(options.get, ("df", "degree", "knots", "breaks"))])
        if not state and arguments and function is not _vocabulary()["cut"]:
            _require_finite(text, np.asarray(arguments[0]))
        if only_learn and number == 0:
            from jaxglm.inputs.formulas.transforms import learn_state

            return learn_state(function, state, *arguments, **options)
        return function(*arguments, **options, _state=state)

    scope = {**names, **_vocabulary(), **{f"{_COLUMN}{i}": column for i, column in enumerate(columns)}}
    scope |= {"_call": call, "_counted": _counted, "__builtins__": {"__import__": __import__}}
    try:
        with np.errstate(all="ignore"):
            return eval(code, scope)
    except InputError:
        raise
    except Exception as error:
        remedy = "A power is written **." if "^" in text else "Check its arguments and its columns' types."
        if "bound" in str(error):
            remedy = "A spline covers the range that it was fitted on, unless it has extrapolation='extend' or 'clip'."
        raise InputError(f"Cannot compute {text}: {str(error).rstrip('.')}. {remedy}") from error


def _require_narrow(text: str, sizes: Sequence[Any]) -> None:
    """Each size is a transform's degree, its degrees of freedom or its knots."""
    width = max(int(size) if isinstance(size, Integral) else np.size(size) for size in sizes)
    if width > _MOST_BASIS_COLUMNS:
        raise InputError(f"{text} asks for {width:,} columns, and the limit is {_MOST_BASIS_COLUMNS:,}. Use fewer.")


def _require_finite(text: str, values: np.ndarray) -> None:
    """One infinite value would spoil a mean or the knots, and so every row."""
    if values.dtype.kind == "f" and (count := np.count_nonzero(np.isinf(values))):
        raise InputError(
            f"{text} cannot learn from infinite values, such as log(0), and {count:,} of its {len(values):,} rows "
            "have one. Drop those rows or correct them."
        )


def learns(expression: Expression, names: Mapping[str, Any]) -> bool:
    """Whether it calls a transform that learns from the data."""
    scope = {**names, **_vocabulary()}
    called = (_dotted(node.func).split(".") for node in ast.walk(expression.body) if isinstance(node, ast.Call))
    return any(_is_stateful(reduce(lambda at, name: getattr(at, name, None), p[1:], scope.get(p[0]))) for p in called)


def _is_stateful(function: Any) -> bool:
    return getattr(function, "__is_stateful_transform__", False)


def coding_of(text: str, expression: Expression, names: Mapping[str, Any]) -> tuple[Any, Any]:
    """The `contrasts` and `levels` of C(column, contrasts, levels=...)."""
    if expression.coding is None:
        return None, None
    scope = {**names, "C": lambda contrasts=None, *, levels=None: (contrasts, levels)}
    return evaluate(text, _compiled(expression.coding), (), scope, {})


def unstorable(expression: Expression, names: Mapping[str, Any]) -> str | None:
    """The first thing in the expression that is not on the lists."""
    for name, value in names.items():
        if np.asarray(value).dtype.kind not in "biufU":
            return f"the caller's {name}"
    columns = (f"{_COLUMN}{i}" for i in range(len(expression.columns)))
    known = {*names, *columns, *_CONTRAST_NAMES, "np.pi", "np.e", "np.inf", "Inf"}
    pending: list[ast.AST] = list(expression.parts)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call):
            if _dotted(node.func) not in _STORABLE_FUNCTIONS:
                return f"the function {expression.shown(node.func)}"
            if words := [word.arg for word in node.keywords if word.arg not in _STORABLE_KEYWORDS]:
                return f"the option {words[0] or '**'}"
            pending += [*node.args, *(word.value for word in node.keywords)]
        elif isinstance(node, _STORABLE_SYNTAX):
            pending += ast.iter_child_nodes(node)
        elif _dotted(node) not in known:
            return expression.shown(node) or f"the operator {type(node).__name__}"
    return None
