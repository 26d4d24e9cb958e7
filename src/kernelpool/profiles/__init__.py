"""What profilers wrote, read into kernel times and instruction stalls. Needs no GPU and no torch."""
