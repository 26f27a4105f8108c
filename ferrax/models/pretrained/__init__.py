"""Finding pretrained files, and reading each architecture's configuration and weights."""
