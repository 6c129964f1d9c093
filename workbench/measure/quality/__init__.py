"""What a variant's differences cost, in the task's own metric."""
