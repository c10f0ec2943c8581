"""Conditions as text, such as `day >= '2026-03-05' and country in ('US', 'DE')`.

The text is parsed with `ast`, and never evaluated. As in SQL, a comparison with a null is neither
true nor false, so its row meets neither the comparison nor its `not`.
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar, cast

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import suggest

from .comparisons import (
    Misfit,
    Number,
    Operator,
    TestedColumn,
    Value,
    among,
    compare,
    is_local_time,
    zone_of,
)

MAX_CONDITION_CHARACTERS = 100_000

_T = TypeVar("_T")
_EXAMPLE = "Write it as in Python: day >= '2026-03-05' and `unit price` is not None."
_LIMITS = (
    "A condition only compares a column, or len(column), with values or with another column. For "
    "anything more, filter in a step of your own, between ReadTableBatches and WriteDataset."
)
# A string, a name in backticks, a name that Python would normalize, a comment, or one of pandas'
# operators. A string's closing quote is optional. Otherwise each quote inside an unclosed string
# would start a new search to the end of the text.
_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|`(?P<odd>[^`]*)`|(?P<word>\w+)"""
    r"|#[^\r\n]*|&&?|\|\|?|~|\s",
    re.DOTALL,
)
# Arrow turns a series of `and` or of `or` into a chain, and a long chain overflows its stack.
_LONGEST_CHAIN = 64
_WORDS = {"#": " ", "&": " and ", "|": " or ", "~": " not "}
_PLACEHOLDER = "_quoted_name_"
_OPERATORS: dict[type, Operator] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_SIGNS: dict[type, str] = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_HINTS = {
    r"(?<![-'\"\d])\d{4}-\d\d-\d\d": "Put a date in quotes.",
    r"(?<![=!<>])=(?!=)": "Compare with ==.",
    r"<>": "Compare with !=.",
    r"(?i)\bis +(not +)?null\b": "Write None for null.",
    r"\b(AND|OR|NOT|IN)\b": "Write and, or, not and in in lower case.",
    r"(?i)\bbetween\b": "Write a range as 1 <= x <= 9.",
    "[\u2018\u2019\u201c\u201d]": "Use plain quotes.",
}


class _Unsupported(ValueError):
    """The text is valid Python, but more than a condition can do."""


class Comparison(NamedTuple):
    """A test of a column against literals. A null fails it, unless None is among the values."""

    column: str
    operator: str  # "<", "<=", ">", ">=" or "in"
    values: list[Value | None]
    negated: bool


@dataclass(frozen=True)
class Condition:
    """A condition whose syntax has been checked. Its meaning depends on the columns' types."""

    text: str

    def __post_init__(self) -> None:
        _ExpressionBuilder(self.text, None).whole()

    def __str__(self) -> str:
        return f'"{self.text[:200]}"'

    @cached_property
    def names(self) -> list[str]:
        """The columns and parts of structs that the condition names."""
        builder = _ExpressionBuilder(self.text, None)
        builder.whole()
        return list(builder.used)

    def columns(self, schema: pa.Schema) -> list[str]:
        """Returns the columns that the condition uses, or raises an error if it does not fit."""
        builder = _ExpressionBuilder(self.text, schema)
        builder.whole()
        return list(builder.used)

    def expression(self, schema: pa.Schema) -> pc.Expression:
        """Returns the condition as a pyarrow expression, in one file's types."""
        return _ExpressionBuilder(self.text, schema, is_for_one_file=True).whole()

    def check_one_zone(self, schemas: Mapping[str, pa.Schema]) -> None:
        """Refuses a time without a zone if its column has different zones in two files.

        `schemas` has the files' schemas by path.
        """
        first_seen: dict[str, tuple[str, str]] = {}
        for path, schema in schemas.items() if len(schemas) > 1 else ():
            builder = _ExpressionBuilder(self.text, schema, is_for_one_file=True)
            builder.whole()
            for name, zone in builder.zones.items():
                known, where = first_seen.setdefault(name, (zone, path))
                if known != zone:
                    raise OptionError(
                        f'The condition {self} has a time without a zone, but "{name}" is in '
                        f"{known} in {where} and in {zone} in {path}.\n"
                        "Give it one, as in '2026-03-05 00:00Z' or '2026-03-05 00:00-05:00'."
                    )

    def translate(
        self,
        translate_one: Callable[[Comparison], _T | None],
        join: Callable[[list[_T | None], bool], _T | None],
    ) -> _T | None:
        """Returns the condition in another language, such as SQL.

        `translate_one` translates a comparison. `join` combines translated parts, and is told if
        all of them must hold or only one. None stands for a part that cannot be translated.
        """
        return cast("_T | None", _Translator(self.text, translate_one, join).whole())

    def as_far_as(self, schema: pa.Schema) -> pc.Expression:
        """Returns an expression for the rows that may pass, judging by these columns alone."""
        return _ExpressionBuilder(self.text, schema, ignores_others=True).whole()


@lru_cache(maxsize=32)
def _parse(text: str) -> tuple[ast.expr, dict[str, str], bytes]:
    """Returns the syntax tree, the names behind its placeholders, and the line that was parsed."""
    names: dict[str, str] = {}

    def plain(token: re.Match[str]) -> str:
        word = token["word"] or ""
        if token["odd"] is None and word.isascii() and not word.startswith(_PLACEHOLDER):
            return " " if token[0].isspace() else _WORDS.get(token[0][0], token[0])
        placeholder = f"{_PLACEHOLDER}{len(names)}"
        names[placeholder] = word or token["odd"]
        return placeholder

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of a backslash before an ordinary letter.
        line = _TOKEN.sub(plain, text).strip()
        return ast.parse(line, mode="eval").body, names, line.encode()


class _ExpressionBuilder:
    """Builds a condition's pyarrow expression. Without a schema it only checks the syntax.

    Each `not` is pushed down to the comparisons, which reject nulls whether negated or not.
    """

    def __init__(
        self,
        text: str,
        schema: pa.Schema | None,
        is_for_one_file: bool = False,
        ignores_others: bool = False,
    ) -> None:
        self._ignores_others = ignores_others
        self._text, self._schema, self._is_for_one_file = text, schema, is_for_one_file
        self.used: dict[str, None] = {}
        # The zone of each column that is compared with a time that has no zone.
        self.zones: dict[str, str] = {}
        self._types = dict(_paths_and_types(schema or (), ()))
        # A column with a slash in its name wins over a struct's part with the same path.
        self._by_path = {"/".join(names): names for names in sorted(self._types, key=len)[::-1]}

    def whole(self) -> pc.Expression:
        if len(self._text) > MAX_CONDITION_CHARACTERS:
            raise OptionError(
                f"A condition has over {MAX_CONDITION_CHARACTERS:,} characters. "
                "For so many values, filter by a pyarrow expression."
            )
        if not self._text.strip():
            raise OptionError(f"A condition is empty. {_EXAMPLE}")
        subject = f'The condition "{self._text[:200]}"'
        try:
            tree, self._names, self._line = _parse(self._text)
            return self._build(tree, False)
        except Misfit as error:
            raise OptionError(f"{subject} does not fit the columns: {error}") from None
        except (RecursionError, MemoryError):
            raise OptionError(f"{subject} is nested too deeply. Simplify it.") from None
        except (SyntaxError, ValueError) as error:  # A null character raises ValueError.
            code = re.sub(r"""'[^']*'|"[^"]*"|`[^`]*`""", "x", self._text)
            hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, code)]
            cause = str(getattr(error, "msg", error)).split(". ")[0].rstrip(".")
            advice = " ".join(hints) or (_LIMITS if isinstance(error, _Unsupported) else _EXAMPLE)
            raise OptionError(f"{subject} cannot be understood: {cause}.\n{advice}") from None

    def _build(self, node: ast.expr, negated: bool) -> pc.Expression:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self._build(node.operand, not negated)
        if isinstance(node, ast.BoolOp):
            parts = [self._build(value, negated) for value in node.values]
            return self._join_parts(parts, isinstance(node.op, ast.And) != negated)
        if isinstance(node, ast.Compare):
            pairs = zip(pairwise([node.left, *node.comparators]), node.ops, strict=True)
            parts = [self._comparison(*pair, type(op), negated) for pair, op in pairs]
            return self._join_parts(parts, not negated)
        if isinstance(node, ast.Constant) and isinstance(node.value, bool):
            return None if self._schema is None else pc.scalar(node.value != negated)
        return self._comparison(node, ast.Constant(True), ast.Eq, negated, is_bare=True)

    def _join_parts(self, parts: Sequence[pc.Expression], needs_all: bool) -> pc.Expression:
        """Joins parts with `and` or `or`, as a balanced tree.

        Arrow recurses as deep as an expression is.
        """
        if len(parts) == 1 or self._schema is None:
            return parts[0]
        join = operator.and_ if needs_all else operator.or_
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        first, second = (self._join_parts(half, needs_all) for half in halves)
        if len(parts) <= _LONGEST_CHAIN:
            return join(first, second)
        return ~(~first | ~second) if needs_all else ~(~first & ~second)

    def _comparison(
        self, left: ast.expr, right: ast.expr, op: type, negated: bool, is_bare: bool = False
    ) -> pc.Expression:
        if self._operand(left) is None and self._operand(right) is not None and op in _OPERATORS:
            left, right, op = right, left, _MIRRORED.get(op, op)
        if (path := self._operand(left)) is None:
            raise _Unsupported(f"{self._shown(left)} is not a column's name")
        other = self._operand(right) if op in _OPERATORS else None
        value = None if other else self._literal(right)
        if isinstance(value, list | None) and not other and op in _MIRRORED:
            raise _Unsupported(f"{self._shown(right)} has no order")
        if self._schema is None:
            self.used.update(dict.fromkeys(filter(None, [path, other])))
            return None
        if self._ignores_others and not self._by_path.keys() >= {path, other or path}:
            return pc.scalar(True)
        column = self._column(path, left)
        if isinstance(value, list) and pa.types.is_nested(column.plain().type):
            raise Misfit(
                f'"{path}" is {column.type}, which cannot be compared with a list.\n'
                f"Test its length, as in len({path}) > 0."
            )
        if is_local_time(column, value):
            self.zones[path] = zone_of(column.plain().type)
        if is_bare and not column.may_be_boolean:
            raise Misfit(f'"{path}" is {column.type}, and not true or false.\nCompare it.')
        if other:
            return compare(column, _OPERATORS[op], self._column(other, right), negated)
        negated ^= op in (ast.NotEq, ast.NotIn, ast.IsNot)
        if isinstance(value, list | None) or op not in _MIRRORED:
            return among(column, value if isinstance(value, list) else [value], negated)
        return compare(column, _OPERATORS[op], value, negated)

    def _operand(self, node: ast.expr) -> str | None:
        """Returns the column that a node names, by itself or as `len(column)`."""
        if not isinstance(node, ast.Call):
            return self._path(node)
        is_length = isinstance(node.func, ast.Name) and node.func.id == "len"
        return (
            self._path(node.args[0])
            if is_length and len(node.args) == 1 and not node.keywords
            else None
        )

    def _path(self, node: ast.expr) -> str | None:
        """Returns the column, or the part of a struct as `parent/child`, if the node names one."""
        if isinstance(node, ast.Name):
            return self._names.get(node.id, node.id)
        if isinstance(node, ast.Attribute) and (parent := self._path(node.value)):
            return f"{parent}/{self._names.get(node.attr, node.attr)}"
        return None

    def _literal(self, node: ast.expr) -> Value | list[Value | None] | None:
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return [self._single_literal(item) for item in node.elts]
        return self._single_literal(node)

    def _single_literal(self, node: ast.expr) -> Value | None:
        sign = None
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
            sign, node = -1 if isinstance(node.op, ast.USub) else 1, node.operand
        if isinstance(node, ast.Constant):
            if isinstance(node.value, float):  # Use the digits, which a float may have rounded.
                digits = self._line[node.col_offset : node.end_col_offset].decode()
                with suppress(ArithmeticError, ValueError):
                    return Number("-" * (sign == -1) + digits)
            if isinstance(node.value, int | float):
                return node.value if sign is None else sign * node.value
            if sign is None and isinstance(node.value, str | bytes | None):
                return node.value
        raise _Unsupported(f"{self._shown(node)} is not a number, or text in quotes")

    def _shown(self, node: ast.expr) -> str:
        """Returns a node's text for an error message, with the user's names restored."""
        return re.sub(
            rf"{_PLACEHOLDER}\d+", lambda name: self._names.get(name[0], ""), ast.unparse(node)
        )[:80]

    def _column(self, path: str, node: ast.expr) -> TestedColumn:
        names = self._by_path.get(path) or self._by_path.get(path.replace("/", "."))
        if names is None:
            if self._is_for_one_file:  # Only other files' structs have this part.
                return TestedColumn(path, pc.scalar(None), pa.null())
            hint = suggest(path, sorted(self._by_path))
            raise Misfit(
                f"there is no column \"{path}\". {hint}\nText needs quotes, as in x == 'US'."
            )
        self.used[names[0]] = None
        column = TestedColumn(path, pc.field(*names), self._types[names])
        return column.length() if isinstance(node, ast.Call) else column


class _Translator(_ExpressionBuilder, Generic[_T]):
    """Walks a condition for `Condition.translate`, which describes the two functions."""

    def __init__(
        self,
        text: str,
        translate_one: Callable[[Comparison], _T | None],
        join: Callable[[list[_T | None], bool], _T | None],
    ) -> None:
        super().__init__(text, None)
        self._translate_one, self._join = translate_one, join

    def _join_parts(self, parts: Sequence[_T | None], needs_all: bool) -> _T | None:
        return self._join(list(parts), needs_all)

    def _comparison(
        self, left: ast.expr, right: ast.expr, op: type, negated: bool, is_bare: bool = False
    ) -> _T | None:
        if self._operand(left) is None:
            left, right, op = right, left, _MIRRORED.get(op, op)
        if (path := self._path(left)) is None or self._operand(right) is not None:
            return None
        value = self._literal(right)
        negated ^= op in (ast.NotEq, ast.NotIn, ast.IsNot)
        values = value if isinstance(value, list) else [value]
        return self._translate_one(Comparison(path, _SIGNS.get(op, "in"), values, negated))


def _paths_and_types(
    fields: Iterable[pa.Field], parent: tuple[str, ...]
) -> list[tuple[tuple[str, ...], pa.DataType]]:
    """Returns the path and type of each field, and of every part of a struct within it."""
    found = []
    for field in fields:
        found.append(((*parent, field.name), field.type))
        if pa.types.is_struct(field.type):
            found += _paths_and_types(field.type, (*parent, field.name))
    return found
