"""The models that are served: each `model` with its files, and the `catalog` of their names."""
