"""Ways to write what the rewrites look for, which several test files go through."""
