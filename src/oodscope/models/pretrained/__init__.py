"""Models from transformers, timm and sentence-transformers, each with its own preprocessing."""
