"""LoRA adapters on one base model, mixed in a batch."""
