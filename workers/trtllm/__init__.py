"""TensorRT-LLM's LLM API, in this process."""
