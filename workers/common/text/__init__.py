"""From a prompt to token ids and back: chat templates, thinking controls, tokenizers and detokenizers."""
