"""Workers for models behind an HTTP server: OpenAI-compatible servers and Triton. None of them imports torch."""
