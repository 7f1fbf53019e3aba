"""Design matrices with a given condition number."""

import numpy as np
from scipy.linalg import hadamard


def make_conditioned_design(n, condition, rng, p=8):
    """Return U S H, whose columns are centered and of equal variance.

    H is a Hadamard matrix, so standardization leaves the condition number at `condition`.
    """
    draws = rng.normal(size=(n, p))
    left_vectors = np.linalg.qr(draws - draws.mean(0))[0]
    singular_values = np.geomspace(1, 1 / condition, p)
    scale = np.sqrt(n / (singular_values**2).mean())
    return scale * left_vectors * singular_values @ hadamard(p) / np.sqrt(p)
