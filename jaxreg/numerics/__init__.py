"""Compensated sums, distributions, small products and random draws."""
