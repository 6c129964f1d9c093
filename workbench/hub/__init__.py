"""Checkpoints on the Hugging Face Hub or in a folder: finding, sizing, downloading and reading them."""
