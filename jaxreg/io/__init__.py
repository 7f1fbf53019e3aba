"""Reading and writing tables, and the saved format of fits."""
