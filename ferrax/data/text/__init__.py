"""Text for language models: records, their tokens, and rows of packed examples."""
