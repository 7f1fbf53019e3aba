"""From a formula and a data frame to a design matrix, and the `Model` that holds both.

`terms` and `syntax` parse the formula, `expressions` and `factors` evaluate it, `design` and
`arrays` build X and y, and `fitting` calls the array-level fit function.
"""
