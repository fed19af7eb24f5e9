"""Arithmetic over a row's columns. A formula may come from a policy file, so it is parsed and never run as code."""

import ast
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uwcql.protos.errors import UwcqlError
from uwcql.protos.tensors import Doubles

Values = Mapping[str, NDArray[np.floating[Any]]]
# A part of a formula, ready to be worked out from the columns' values.
Term = Callable[[Values], Any]

# Each term of a sum counts as a level.
MAX_LENGTH, MAX_DEPTH = 4000, 200
_NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WORD = re.compile(rf"`[^`]*`|{_NUMBER.pattern}|[^\W\d]\w*")
_STRAY = re.compile(r"[^-+*/<>=!(), _]|//|<<|>>|(?<![<>=!])=(?!=)")
_SIGNS: dict[type, np.ufunc] = {ast.USub: np.negative, ast.UAdd: np.positive}
_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
_COMPARISONS: dict[type, np.ufunc] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.absolute,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "min": np.minimum,
    "max": np.maximum,
}
_ODD_NAMES = "Put an odd name in backticks, as in `TT101.PV`, and the formula in single quotes for the shell."
_HINTS = {"^": "Write a power with **.", "=": "Compare with ==.", "`": "A name needs a backtick on each side."}
_ROWS_AT_ONCE = 2**15


class Formula:
    """Numbers, names, `+ - * / **`, comparisons (1 if true, else 0), `abs`, `sqrt`, `exp`, `log`, `min` and `max`.

    Attributes:
        names: the columns that it uses, as typed, without backticks.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise UwcqlError(f"The reward formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
        self.text = re.sub(r"\s", " ", text).strip()
        if not self.text:
            raise UwcqlError("The reward formula is empty.")
        self._words = {word.span(): word.group() for word in _WORD.finditer(self.text)}
        self._uses: list[str] = []
        self._term = self._build(self._parse(), 0)
        self.names = tuple(dict.fromkeys(self._uses))
        if not self.names and not np.isfinite(value := self({}, 1)[0]):
            raise UwcqlError(f"The reward formula comes to {value}, which is not a finite number.")

    def __call__(self, columns: Values, rows: int) -> Doubles:
        """The value for each row, from a column for each of `names`. It is NaN wherever one of them is."""
        results = np.empty(rows)
        with np.errstate(all="ignore"):
            for start in range(0, rows, _ROWS_AT_ONCE):  # so that the terms stay in the processor's cache
                part = slice(start, start + _ROWS_AT_ONCE)
                results[part] = self._term({name: columns[name][part] for name in self.names})
        return results

    def _parse(self) -> ast.expr:
        # Python sees only the operators. Each word is blanked out, so that `yield` and `TT101.PV` can be names.
        outline = _WORD.sub(lambda word: "_" * len(word.group()), self.text)
        if stray := _STRAY.search(outline):
            raise self._error(stray.start(), _HINTS.get(stray.group(), _ODD_NAMES))
        try:
            return ast.parse(outline, mode="eval").body
        except SyntaxError as error:
            if "nested" in error.msg:
                raise _too_deep() from None
            at = (error.offset or len(outline) + 1) - 1
            if outline.count("(") != outline.count(")"):
                raise self._error(at, "Its brackets do not pair up.") from None
            raise self._error(at, f"A value or an operator is missing. {_ODD_NAMES}") from None
        except RecursionError, MemoryError:  # how the parser reports that its stack is full
            raise _too_deep() from None

    def _build(self, node: ast.expr, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise _too_deep()
        build = functools.partial(self._build, depth=depth + 1)
        match node:
            case ast.Name():
                return self._value(node)
            case ast.UnaryOp(op, operand) if type(op) in _SIGNS:
                return _applied(_SIGNS[type(op)], [build(operand)])
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _applied(_OPERATORS[type(op)], [build(left), build(right)])
            case ast.Call(ast.Name() as name, arguments, []):
                return _applied(self._function(name, len(arguments)), [*map(build, arguments)])
            case ast.Compare(left, ops, rest):
                first_use = len(self._uses)
                sides = [*map(build, [left, *rest])]
                return _compared([_COMPARISONS[type(op)] for op in ops], sides, self._uses[first_use:])
        raise self._error(node.col_offset, "It must come to one number, and decimals take a point.")

    def _word(self, node: ast.Name) -> str:
        if (word := self._words.get((node.col_offset, node.col_offset + len(node.id)))) is None:
            raise self._error(node.col_offset, f"An operator is missing. {_ODD_NAMES}")
        return word

    def _value(self, node: ast.Name) -> Term:
        if _NUMBER.fullmatch(word := self._word(node)):
            return lambda columns: np.float64(word)
        if not (name := word.strip("`").strip()):
            raise self._error(node.col_offset, "There is no name between the backticks.")
        self._uses.append(name)
        return lambda columns: columns[name].astype(np.float64)

    def _function(self, node: ast.Name, arguments: int) -> np.ufunc:
        if not (function := _FUNCTIONS.get((name := self._word(node)).lower())):
            raise self._error(node.col_offset, f"The functions are {', '.join(_FUNCTIONS)}. {_ODD_NAMES}")
        if min(arguments, 2) != function.nin:
            wanted = "one value" if function.nin == 1 else "two values or more"
            raise self._error(node.col_offset, f"{name} takes {wanted}.")
        return function

    def _error(self, at: int, advice: str) -> UwcqlError:
        where = f"character {at + 1} ({self.text[at : at + 20]!r})" if at < len(self.text) else "its end"
        return UwcqlError(f"Cannot read the reward formula at {where}. {advice}")


def _too_deep() -> UwcqlError:
    return UwcqlError(f"The reward formula has more than {MAX_DEPTH} operations inside one another.")


def _applied(function: np.ufunc, terms: list[Term]) -> Term:
    def apply(columns: Values) -> Any:
        result = terms[0](columns)
        for term in terms[1:]:
            result = _keeping_nan(function, result, term(columns))
        return function(result) if len(terms) == 1 else result

    return apply


def _compared(comparisons: list[np.ufunc], sides: list[Term], names: list[str]) -> Term:
    def compare(columns: Values) -> Any:
        values = [side(columns) for side in sides]
        if any(columns[name].dtype == np.float32 for name in names):
            # A logged 20.1 is kept as 20.100000381, and must not count as more than 20.1.
            values = [np.where(np.isinf(short := np.float32(value)), value, short) for value in values]
        pairs = zip(comparisons, itertools.pairwise(values), strict=True)
        return functools.reduce(np.multiply, (_keeping_nan(comparison, *pair) for comparison, pair in pairs))

    return compare


def _keeping_nan(function: np.ufunc, left: Any, right: Any) -> Any:
    """A comparison or a power would turn an unknown value into a plain 0 or 1."""
    if function is np.power or function in _COMPARISONS.values():
        return np.where(np.isnan(left) | np.isnan(right), np.nan, function(left, right))
    return function(left, right)
