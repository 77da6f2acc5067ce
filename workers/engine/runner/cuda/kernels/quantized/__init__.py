"""Matrix products whose weights stay quantized in GPU memory."""
