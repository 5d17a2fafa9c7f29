"""The default networks, and what is needed to call, check and save a user's model."""
