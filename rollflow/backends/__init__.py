"""What each deep-learning framework implements, in a subfolder of its own."""
