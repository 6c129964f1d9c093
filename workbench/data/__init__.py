"""From users' files and lists to batches of tensors."""
