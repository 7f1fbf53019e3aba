"""Exact CART trees. `builder` holds the algorithm; `criteria` and `splitters` are its parts."""
