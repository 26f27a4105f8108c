"""The training loop: batches, compiled steps, and the epochs that run them."""
