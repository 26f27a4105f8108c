"""cuDNN's attention, and forms for XLA's GPU back end."""
