"""The checks of a rule, the order in which they run, and the findings that they give."""
