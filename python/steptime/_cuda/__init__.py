"""torch.cuda, as it answers for the virtual GPU."""
