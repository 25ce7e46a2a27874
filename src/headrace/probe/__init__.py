"""`headrace probe`: whether a job is worth training, found without training it."""
