"""The rows of `core/engines.py` that speak OpenAI's APIs. Columns and rows are added there."""

from gateway.core import engines
from gateway.core.engines import Engine

__all__ = ["ENGINES", "Engine"]

ENGINES = {name: row for name, row in engines.ENGINES.items() if row.protocol == "openai"}
