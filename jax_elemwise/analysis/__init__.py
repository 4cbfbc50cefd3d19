"""Turns array code into a kernel's views: slices, joins, reshapes, sums and aliases."""
