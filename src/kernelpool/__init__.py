"""GPU operators for PyTorch: every kernel competes, and the fastest one proven right serves."""
