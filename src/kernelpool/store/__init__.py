"""What tuning found, and what it has yet to be asked. Nothing here imports torch."""
