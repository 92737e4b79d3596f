"""from_pretrained needs no weights, and generate() is timed token by token."""
