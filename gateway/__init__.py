"""One OpenAI base URL in front of vLLM, Triton, llama.cpp and the like."""

from gateway.app import create_app
from gateway.config.loading import load_config

__all__ = ["create_app", "load_config"]
