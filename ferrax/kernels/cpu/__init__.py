"""Forms for XLA's CPU back end, with its barriers and version checks."""
