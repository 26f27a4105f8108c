"""NNX modules that hold a model of another library, so that `fit` can train it."""
