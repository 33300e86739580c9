"""Turns ended sections into spans, and ships or stores them."""
