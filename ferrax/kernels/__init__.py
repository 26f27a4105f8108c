"""The passes of the heavy ops: arrays in and arrays out, with no validation."""
