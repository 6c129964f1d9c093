"""What BetterTransformer and jagged share: running a transformers model on packed tokens, with no padding."""
