"""GPU work that PyTorch's dispatcher does not see, or whose cost the user declares."""
