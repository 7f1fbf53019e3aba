"""Models whose formulas a new fit reads differently from the release that wrote format 1.

`format1/` holds that release's files, and its predictions for `make_new_rows()`.
"""

import numpy as np

from tests.support import make_frame

FORMULAS = {
    "boolean": ("y ~ x:flag + I(z > 0) + C(x > 3)", "ols"),
    "boolean-text": ("y ~ x + answer", "ols"),
    "splines": ("y ~ cr(x, df=4) + bs(z, df=5, include_intercept=True) + kind", "ols"),
    "constant": ("y ~ I(x * pi) + log(x, z)", "ols"),
    "missing": ("y ~ where(z > 0, x, 0) + I((x > 2) & (z > 0))", "ols"),
    "dates": ("y ~ day + C(timestamp)", "ols"),
    "tree": ("flag ~ x:z + kind - 1", "tree"),
}


def make_training_rows():
    data = make_frame()
    index = np.arange(100)
    days = np.datetime64("2020-01-01") + (index % 3).astype("timedelta64[D]")
    return data.assign(
        flag=data.side == "left",
        answer=np.where(data.side == "left", "TRUE", "FALSE"),
        pi=data.z,
        day=days.astype(str),
        timestamp=(18628 + index % 2).astype("datetime64[D]").astype("datetime64[s]"),
    )


def make_new_rows():
    data = make_training_rows()
    data.loc[:9, "x"] = data.loc[10:19, "z"] = np.nan
    return data
