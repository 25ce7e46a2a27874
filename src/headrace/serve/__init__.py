"""`headrace serve` and `headrace chat`: a checkpoint behind the endpoint, or in the terminal."""
