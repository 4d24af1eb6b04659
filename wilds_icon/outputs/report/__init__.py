"""The HTML report about finished runs."""
