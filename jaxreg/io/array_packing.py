"""Arrays as archive members. Small ones share a member, since each member is slow to open."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

SHARED_MEMBER = "small"
MAX_SHARED_BYTES = 2**16

# A member name, or the dtype string, shape and byte offset of an array in the shared member.
type ArrayLocation = str | list[Any]


class ArrayPacker:
    def __init__(self) -> None:
        self._small = bytearray()
        self._large: dict[str, np.ndarray] = {}

    def add_array(self, array: np.ndarray) -> ArrayLocation:
        """Store `array`, and return its location."""
        if array.dtype.hasobject:
            raise TypeError("An array of Python objects cannot be saved.")
        if array.nbytes >= MAX_SHARED_BYTES:
            name = str(len(self._large))
            self._large[name] = array
            return name
        self._small += array.tobytes()
        return [array.dtype.str, array.shape, len(self._small) - array.nbytes]

    def get_members(self) -> dict[str, np.ndarray]:
        return {SHARED_MEMBER: np.frombuffer(self._small, "uint8"), **self._large}


def make_array_reader(members: Mapping[str, np.ndarray]) -> Callable[[ArrayLocation], np.ndarray]:
    shared_bytes = members[SHARED_MEMBER]

    def read_array(location: ArrayLocation) -> np.ndarray:
        if isinstance(location, str):
            return members[location]
        dtype, shape, offset = location
        return np.frombuffer(shared_bytes, dtype, math.prod(shape), offset).reshape(shape).copy()

    return read_array
