"""Operators on packed tokens. `native` is plain PyTorch; `gpu` holds their Triton twins and imports Triton."""
