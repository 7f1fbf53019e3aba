"""Random forests of exact trees."""
