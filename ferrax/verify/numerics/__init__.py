"""Evaluating gradients in float64, and comparing them beyond their rounding error."""
