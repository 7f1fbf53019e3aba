"""Type aliases that the modules of this package share."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol, runtime_checkable

import pandas as pd


@runtime_checkable
class SupportsArrowStream(Protocol):
    """A table that implements the Arrow PyCapsule interface, as Polars and Arrow tables do."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


# A Series is one row, and a mapping holds one column for each key.
type DataFrameLike = pd.DataFrame | pd.Series | SupportsArrowStream | Mapping[str, object]
# Keyword arguments, or the state of a transform. The type of each value depends on its key.
type Options = dict[str, Any]
# A value of a categorical column. A new fit stores only bool, int, float and str.
type Level = Hashable
# The result of any model. `Model` forwards attribute access to it, so it has no static type.
type FitResult = Any
