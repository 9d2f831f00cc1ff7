"""One OpenAI base URL in front of vLLM, Triton, llama.cpp and the like."""
