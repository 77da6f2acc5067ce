"""What the backends share: fetching and reading checkpoints, tokenizers, chat templates and devices."""
