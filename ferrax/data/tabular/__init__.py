"""The reader of CSV and TSV files, from bytes to columns of numbers and categories."""
