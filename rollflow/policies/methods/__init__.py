"""The policy of each method, with its config section and its own loss."""
