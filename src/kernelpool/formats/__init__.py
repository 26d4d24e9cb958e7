"""Number formats and weight layouts in plain torch. These definitions are what the kernels must match."""
