"""Generating tokens, for any model that can read a prompt and take a step."""
