"""Translating a traced forward pass to ONNX."""
