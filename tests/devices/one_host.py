"""One of two processes, each of which holds half of the rows."""

import json
import sys
from functools import partial

import jax
import numpy as np
from jax._src.lib import _jax
from jax.sharding import NamedSharding, PartitionSpec

import jaxreg
from tests.support import make_regression_data

address, number = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_enable_x64", True)
# Left alone, Gloo listens on the address of the machine's name, and JAX has no setting for it.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)

rows = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
X, y = (
    jax.make_array_from_process_local_data(rows, np.split(a, 2)[number])
    for a in make_regression_data(4096)
)
fit, groups = jaxreg.ols(X, y), (abs(y) * 3).astype(int)
try:
    jaxreg.ols(X, y, weights=y)
except ValueError as error:
    message = str(error)
results = {
    "ols": fit.params.tolist(),
    "clustered": jaxreg.ols(X, y, cov="cluster", groups=groups).stderr.tolist(),
    "classes": jaxreg.classification_tree(X, groups, max_depth=3).classes.tolist(),
    "error": message,
    "mle": jaxreg.mle(X, y).params.tolist(),
    "own predictions": fit.predict(X).addressable_data(0).tolist(),
    "tree": jaxreg.regression_tree(X, y, max_depth=3).to_text(),
}
print(json.dumps(results))
