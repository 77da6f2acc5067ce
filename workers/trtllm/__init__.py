"""The backend that runs TensorRT-LLM's LLM API in this process."""
