"""A fleet over MQTT 5, for machines that can only dial out."""
