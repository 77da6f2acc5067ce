"""OpenAI's wire format: the requests that clients send, and the responses that they get."""
