"""The public ops beside their peers and the hardware's floor."""
