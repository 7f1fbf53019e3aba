"""The term algebra of a formula. An operator that would have no effect raises `ValueError`."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, NoReturn

from jaxreg.formula import syntax
from jaxreg.formula.names import resolve_column_name

MAX_COLUMNS = 5000
MAX_TERM_PAIRS = 10**6  # that one operator may multiply
MAX_PARENTHESIS_DEPTH = 50
WORD = r"""[^\s~+\-*/:^%()\[\]{}|&<>=!,;'"`#@$?\\]+"""
TOKEN = re.compile(rf"(?P<name>`[^`]+`)|(?P<word>{WORD})|{syntax.QUOTED}|\*\*|%in%|\S")
NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE]\d+)?", re.ASCII)


class Operand(NamedTuple):
    text: str
    column_name: str | None  # None unless the operand is only a name, as x, `x` and Q("x") are
    is_expression: bool = False

    @property
    def key(self) -> tuple[bool, str]:
        return self.column_name is None, self.column_name or self.text

    def find_names(self) -> Iterable[str]:
        if self.column_name is not None:
            return [self.column_name]
        return syntax.find_names(syntax.parse_expression(self.text))


class Token(NamedTuple):
    text: str
    start: int
    operand: Operand | None = None


class FormulaTerms(NamedTuple):
    responses: list[Operand]
    terms: list[tuple[Operand, ...]]  # in order of degree
    intercept: bool
    excluded_columns: list[str]  # subtracted from a dot, and not yet known to exist


# An ordered set of terms, keyed regardless of the order of their operands.
type TermSet = dict[frozenset[tuple[bool, str]], tuple[Operand, ...]]
INTERCEPT: frozenset[tuple[bool, str]] = frozenset()


def parse_terms(formula: str, column_names: Sequence[str]) -> FormulaTerms:
    """`column_names` are what a dot stands for, less those in the response; empty if unknown."""
    if not isinstance(formula, str):
        raise TypeError(f'formula must be a string, such as "y ~ x", not {type(formula).__name__}.')
    tokens = list(_tokenize(formula))
    tildes = [index for index, token in enumerate(tokens) if token.text == "~"]
    if len(tildes) != 1 or tildes[0] == 0:
        raise ValueError(
            f'A formula has a response, "~", and terms, as in "y ~ a + b"; not {formula!r}.'
        )
    left = tokens[: tildes[0]]
    right = tokens[tildes[0] + 1 :]
    if any(token.operand is None and token.text not in ("+", "(", ")") for token in left):
        text = formula[: tokens[tildes[0]].start].strip()
        raise ValueError(
            f"The response {text!r} must be a column or an expression, or several joined by +. "
            f"For arithmetic write {_format_arithmetic(text)}."
        )
    responses = [operand for (operand,) in _Parser(formula, left, []).parse({}).values()]
    dot_names = _expand_dot(responses, right, column_names) if column_names else None
    parser = _Parser(formula, right, dot_names)
    terms = parser.parse({INTERCEPT: ()})
    ordered = sorted(filter(None, terms.values()), key=len)
    return FormulaTerms(responses, ordered, INTERCEPT in terms, parser.excluded_columns)


def _tokenize(formula: str) -> Iterator[Token]:
    position = 0
    while match := TOKEN.search(formula, position):
        start, position = match.span()
        text = match[0]
        operand = None
        if text == "{" or (match["word"] and formula.startswith(("(", "["), position)):
            position = _find_closing_bracket(formula, start)
            text = formula[start:position]
            source = syntax.normalize_expression(text[1:-1] if text[0] == "{" else text)
            operand = Operand(source, syntax.get_name(syntax.parse_expression(source)), True)
        elif match["name"]:
            operand = Operand(text[1:-1], text[1:-1])
        elif match["word"] and text != "." and not NUMBER.fullmatch(text):
            operand = Operand(text, text)
        yield Token(text, start, operand)


def _find_closing_bracket(formula: str, start: int) -> int:
    """The index after the bracket that closes the first one from `start`."""
    depth = 0
    for match in re.compile(rf"{syntax.QUOTED}|([(\[{{])|([)\]}}])").finditer(formula, start):
        depth += bool(match[1]) - bool(match[2])
        if depth == 0:
            return match.end()
    raise ValueError(f"The formula {formula!r} cannot be read: a bracket is never closed.")


def _expand_dot(
    responses: list[Operand], tokens: list[Token], column_names: Sequence[str]
) -> list[str]:
    """The columns that a dot stands for, spelled as elsewhere in the formula."""
    if not any(token.text == "." for token in tokens):
        return []
    constants = set(syntax.CONSTANT_NAMES) - set(column_names)

    def resolve_names(operand: Operand) -> dict[str | None, str]:
        names = (n for n in operand.find_names() if operand.column_name or n not in constants)
        return {resolve_column_name(name, column_names): name for name in names}

    response_columns = {column for operand in responses for column in resolve_names(operand)}
    spellings = {}
    for operand in filter(None, (token.operand for token in tokens)):
        for column, name in resolve_names(operand).items():
            # Python's parser has normalized the names inside an expression.
            if not operand.is_expression or name != unicodedata.normalize("NFKC", column or ""):
                spellings[column] = name
    return [spellings.get(name, name) for name in column_names if name not in response_columns]


def _format_arithmetic(text: str) -> str:
    return f"I({text.replace('^', '**').replace(':', '*')})"


def _collect_terms(terms: Iterable[tuple[Operand, ...]]) -> TermSet:
    collected: TermSet = {}
    for term in terms:
        collected.setdefault(frozenset(operand.key for operand in term), term)
    return _check_term_count(collected)


def _multiply_terms(left: TermSet, right: TermSet) -> TermSet:
    if len(left) * len(right) > MAX_TERM_PAIRS:
        raise ValueError(
            f"The formula multiplies {len(left):,} terms by {len(right):,}, and can give "
            f"{MAX_COLUMNS:,} columns. Use fewer columns, or interactions of a lower order."
        )
    products: TermSet = {}
    for left_key, left_term in left.items():
        for right_key, right_term in right.items():
            if (key := left_key | right_key) not in products:
                products[key] = (*left_term, *(o for o in right_term if o.key not in left_key))
        _check_term_count(products)
    return products


def _check_term_count(terms: TermSet) -> TermSet:
    if len(terms) - (INTERCEPT in terms) > MAX_COLUMNS:
        raise ValueError(
            f"The formula would give more than {MAX_COLUMNS:,} columns, which is the limit. Use "
            "fewer columns, or interactions of a lower order."
        )
    return terms


class _Parser:
    """Recursive descent over one side. Precedence rises: + and -; *, / and %in%; :; ** and ^."""

    def __init__(self, formula: str, tokens: list[Token], dot_names: list[str] | None) -> None:
        self.formula = formula
        self.tokens = [*tokens, Token("", len(formula))]
        self.dot_names = dot_names
        self.index = 0
        self.depth = 0
        self.last_dot_index = -1
        self.excluded_columns: list[str] = []

    def parse(self, initial_terms: TermSet) -> TermSet:
        terms = self._parse_sum(initial_terms)
        if self.index < len(self.tokens) - 1:
            self._raise_unexpected_token()
        return terms

    def _accept(self, *symbols: str) -> str | None:
        if (text := self.tokens[self.index].text) not in symbols:
            return None
        self.index += 1
        return text

    def _get_source(self, start_index: int) -> str:
        last = self.tokens[self.index - 1]
        return self.formula[self.tokens[start_index].start : last.start + len(last.text)]

    def _parse_sum(self, terms: TermSet) -> TermSet:
        start_index = self.index
        while True:
            is_negative = False
            while sign := self._accept("+", "-"):
                is_negative ^= sign == "-"
            operand: TermSet = {INTERCEPT: ()}
            if self.depth == 0 and self._accept("0"):
                is_negative = not is_negative
            else:
                operand = self._parse_product()
            if is_negative:
                self._subtract(terms, operand, start_index)
            else:
                terms.update({key: term for key, term in operand.items() if key not in terms})
                _check_term_count(terms)
            if self.tokens[self.index].text not in ("+", "-"):
                return terms

    def _subtract(self, terms: TermSet, removed: TermSet, start_index: int) -> None:
        has_dot = self.last_dot_index >= start_index
        for key, term in removed.items():
            if terms.pop(key, None) is not None or (key == INTERCEPT and self.depth == 0):
                continue
            if has_dot and len(term) == 1 and term[0].column_name is not None:
                self.excluded_columns.append(term[0].column_name)
            elif not has_dot or self.dot_names is not None:
                source = self._get_source(start_index)
                name = ":".join(operand.text for operand in term) or "1"
                hint = "" if term else ' To drop the intercept write "- 1" outside parentheses.'
                raise ValueError(
                    f"{source!r} removes the term {name!r}, which is not among the terms before "
                    f"it.{hint} For a difference write I(a - b), as in "
                    f"{_format_arithmetic(self._get_difference_source(start_index))}."
                )

    def _get_difference_source(self, start_index: int) -> str:
        """The source from the last + sign, which is the difference that may have been meant."""
        indices = range(self.index - 1, start_index, -1)
        if self.tokens[self.index - 1].text == ")":
            return self._get_source(start_index)
        return self._get_source(
            next((i + 1 for i in indices if self.tokens[i].text == "+"), start_index)
        )

    def _parse_product(self) -> TermSet:
        start_index = self.index
        left = self._parse_interaction()
        while symbol := self._accept("*", "/", "%in%"):
            right = self._parse_interaction()
            if symbol == "%in%":
                left, right = right, left
            if symbol == "*":
                added = [*right.values(), *_multiply_terms(left, right).values()]
            else:
                parent = tuple({o.key: o for o in chain(*left.values())}.values())
                added = [*_multiply_terms(_collect_terms([parent]), right).values()]
            result = _collect_terms([*left.values(), *added])
            self._require_effect(result, left, right, start_index)
            left = result
        return left

    def _parse_interaction(self) -> TermSet:
        start_index = self.index
        left = self._parse_power()
        while self._accept(":"):
            right = self._parse_power()
            result = _multiply_terms(left, right)
            if len(left) == len(right) == 1 and next(iter(left)) & next(iter(right)):
                self._require_effect(result, result, result, start_index)
            left = result
        return left

    def _parse_power(self) -> TermSet:
        start_index = self.index
        base = result = self._parse_atom()
        if not self._accept("**", "^"):
            return base
        exponent = self.tokens[self.index].text
        if not exponent.isdecimal() or int(exponent) < 1:
            raise ValueError(
                f"The formula {self.formula!r} cannot be read: the order of interactions must be "
                "a positive integer. For a power of a column write I(x ** 0.5)."
            )
        self.index += 1
        if len(base.keys() - {INTERCEPT}) < 2:
            self._require_effect(base, base, base, start_index)
        for _ in range(min(int(exponent), len(base)) - 1):
            result = _multiply_terms(result, base)
        return result

    def _require_effect(
        self, result: TermSet, left: TermSet, right: TermSet, start_index: int
    ) -> None:
        """Raise if `result` equals an operand, unless a dot makes that depend on the table."""
        if result.keys() in (left.keys(), right.keys()) and self.last_dot_index < start_index:
            source = self._get_source(start_index)
            raise ValueError(
                f"{source!r} crosses a term with itself, which adds nothing to a formula. For "
                f"arithmetic write {_format_arithmetic(source)}."
            )

    def _parse_atom(self) -> TermSet:
        if operand := self.tokens[self.index].operand:
            self.index += 1
            return _collect_terms([(operand,)])
        if self._accept("1"):
            return {INTERCEPT: ()}
        if self._accept("."):
            self.last_dot_index = self.index - 1
            return _collect_terms((Operand(name, name),) for name in self.dot_names or ())
        if not self._accept("("):
            self._raise_unexpected_token()
        self.depth += 1
        if self.depth > MAX_PARENTHESIS_DEPTH:
            raise ValueError(f"A formula can nest {MAX_PARENTHESIS_DEPTH} parentheses.")
        terms = self._parse_sum({})
        if not self._accept(")"):
            self._raise_unexpected_token()
        self.depth -= 1
        return terms

    def _raise_unexpected_token(self) -> NoReturn:
        text = self.tokens[self.index].text
        reason = f"{text!r} is unexpected" if text else "it is incomplete"
        raise ValueError(
            f"The formula {self.formula!r} cannot be read: {reason}. Write arithmetic and "
            "comparisons with I(), as in I(2 * x), and a name with spaces or punctuation in "
            "backticks."
        )
