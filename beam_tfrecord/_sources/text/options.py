"""Checks the options that say how to read CSV and JSON Lines."""

import codecs
import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import check_choice, check_count, name_list, suggest
from beam_tfrecord._sources.options import FormatOptions

UTF8 = "utf-8"
ENCODING_ADVICE = "Pass its encoding (encoding, --encoding), such as cp1252, utf-16 or utf-16-le."
QUOTE_ADVICE = "If quotes are plain text in this file, pass quote_char=\"\" (--quote-char '')."

_TAB_NAMES = ("\\t", "tab")


@dataclass(frozen=True)
class TextOptions:
    """The `FormatOptions` for text, after checking."""

    schema: pa.Schema
    delimiter: str | None = None
    encoding: str = UTF8
    skip_rows: int | None = None
    decimal_point: str | None = None
    column_names: tuple[str, ...] = ()
    quote_char: str | None = None
    escape_char: str = ""
    null_values: tuple[str, ...] = ()
    skips_bad_lines: bool = False

    @classmethod
    def of(cls, options: FormatOptions, skips_bad_lines: bool = False) -> "TextOptions":
        delimiter, point = options["delimiter"], options["decimal_point"]
        if str(delimiter).lower() in _TAB_NAMES:
            delimiter = "\t"
        quote, escape = options["quote_char"], options["escape_char"] or ""
        _check_signs(delimiter, quote, escape)
        if point is not None:
            check_choice("decimal_point", point, (".", ","))
        check_count("skip_rows", options["skip_rows"], least=0)
        encoding = options["encoding"] or UTF8
        try:
            "".encode(encoding), b"x".decode(encoding, "ignore")
        except (LookupError, TypeError, ValueError):
            raise OptionError(f"Unknown encoding {encoding!r}. {ENCODING_ADVICE}") from None
        encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        schema = pa.schema([]) if options["schema"] is None else as_arrow_schema(options["schema"])
        return cls(
            schema,
            delimiter,
            encoding,
            None if options["skip_rows"] is None else int(options["skip_rows"]),
            point,
            _column_names(options["column_names"]),
            quote,
            escape,
            _texts("null_values", options["null_values"], '["NA", "-999"]'),
            skips_bad_lines,
        )

    @property
    def quote(self) -> str:
        return '"' if self.quote_char is None else self.quote_char

    def given_type(self, name: str) -> pa.DataType | None:
        return self.schema.field(name).type if self.schema.get_field_index(name) >= 0 else None

    def check_schema(self, names: Iterable[str], path: str) -> None:
        """Refuses a `schema` option that names a column which is not among `names`."""
        known = dict.fromkeys(names)
        for name in self.schema.names:
            if name not in known:
                raise OptionError(
                    f'{path}: schema names "{name}", which is not a column. {suggest(name, known)}'
                )


def as_text_flag(name: str) -> str:
    """Returns the flag that makes a column text, in JSON if the name is not a plain word."""
    is_plain = re.fullmatch(r"\w+", name)
    schema = f"{name}:STRING" if is_plain else json.dumps([{"name": name, "type": "STRING"}])
    return f"--schema {shlex.quote(schema)}"


def _check_signs(delimiter: object, quote: object, escape: object) -> None:
    """Refuses a delimiter, quote or escape that is not one ASCII character, or is used twice."""
    signs = [
        ("delimiter", delimiter, '";" or "\\t"'),
        ("quote_char", quote or None, '"\'", or empty for none'),
        ("escape_char", escape or None, '"\\"'),
    ]
    for name, sign, example in signs:
        is_one_byte = isinstance(sign, str) and len(sign) == 1 and sign.isascii()
        if sign is not None and (not is_one_byte or sign in ("\0", "\r", "\n")):
            raise OptionError(
                f"{name} must be one ASCII character, such as {example}, not {sign!r}."
            )
    used = [sign for sign in (delimiter, '"' if quote is None else quote, escape) if sign]
    if len(set(used)) < len(used):
        raise OptionError(
            "delimiter, quote_char and escape_char must differ. Doubled quotes need no option."
        )


def _texts(name: str, given: object, example: str) -> tuple[str, ...]:
    items = () if given is None else name_list(given) if isinstance(given, Iterable) else (given,)
    texts = tuple(item for item in items if isinstance(item, str))
    if len(texts) < len(items):
        raise OptionError(f"{name} must be text, such as {example}, not {given!r}.")
    return texts


def _column_names(given: object) -> tuple[str, ...]:
    names = _texts(
        "column_names", given.split(",") if isinstance(given, str) else given, '["a", "b"]'
    )
    names = tuple(name.strip() for name in names)
    if given is not None and (not names or "" in names or len(set(names)) < len(names)):
        raise OptionError(f"column_names must give each column a name of its own, not {given!r}.")
    return names
