"""First-order minimization of an `Objective`, independent of likelihoods and rows."""
