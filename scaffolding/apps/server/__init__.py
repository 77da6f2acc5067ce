"""`scaffolding serve`: controllers behind the OpenAI API."""
