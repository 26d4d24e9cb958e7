"""A pack as a C header and source: the same conditions, winners and launches, over the driver alone."""
