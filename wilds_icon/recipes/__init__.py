"""Recipes: every default as data, with its source, and the code that resolves them."""
