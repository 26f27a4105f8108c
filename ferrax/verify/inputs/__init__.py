"""What is checked: the example call, the rules inside it, and the inputs to try."""
