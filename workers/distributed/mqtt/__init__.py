"""A fleet of workers that meet at an MQTT 5 broker, for machines that cannot accept incoming connections."""
