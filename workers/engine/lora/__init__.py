"""Multi-LoRA serving: several adapters on one base model, mixed in one batch."""
