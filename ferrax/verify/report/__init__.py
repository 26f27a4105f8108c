"""The report that `check` returns, and its text and HTML forms."""
