"""Plain XLA that is right on every back end, and tuned for accelerators."""
