"""Walking and rebuilding jaxprs. No other package does."""
