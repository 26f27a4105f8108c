"""Looking at a program: `explain`, `summary` and `find_nan`."""
