"""`headrace probe`."""
