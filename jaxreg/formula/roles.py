"""The role of each column in a formula, which a file reader needs before it assigns types."""

from collections import Counter
from collections.abc import Sequence

from jaxreg.formula.design import list_label_variables, parse_formula
from jaxreg.formula.names import resolve_column_name


def find_label_columns(formula: str, column_names: Sequence[str]) -> set[str]:
    """The members of `column_names` that `formula` uses only in `C(...)` or compares with text.

    >>> sorted(find_label_columns("y ~ C(a) + C(b) + log(b) + I(c == '10')", ["y", "a", "b", "c"]))
    ['a', 'c']
    """
    parsed = parse_formula(formula, column_names)
    factors = parsed.responses + parsed.factors
    uses, label_uses = (
        Counter(resolve_column_name(name, column_names) for name in names)
        for names in (
            [name for factor in factors for name in factor.find_variables()],
            list_label_variables(factors),
        )
    )
    return {name for name, count in label_uses.items() if name is not None and count == uses[name]}
