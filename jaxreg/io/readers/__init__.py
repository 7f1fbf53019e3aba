"""One reader for each file format. Each returns a `RawTable`, whose cells are not yet parsed."""
