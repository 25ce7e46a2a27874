"""`headrace replay`."""
