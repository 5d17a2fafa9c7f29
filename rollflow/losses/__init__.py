"""Losses and loss terms that several methods share."""
