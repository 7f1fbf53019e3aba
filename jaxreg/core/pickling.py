"""The base of every class that pickles through the saved format's schema."""

from pkgutil import resolve_name
from typing import Any


class SchemaPickled:
    def __reduce__(self) -> Any:
        # By name, since `io` imports the classes that derive from this one.
        return resolve_name("jaxreg.io.pickling:reduce_record")(self)
