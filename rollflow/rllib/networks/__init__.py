"""RLlib 1.x's models, their catalog, and its action distributions."""
