"""The settings: their schema, loading and watching."""
