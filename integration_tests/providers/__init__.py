"""Real model clients, against stand-ins that reject what the real services reject."""
