"""What a user gets from a model or a run: predictions, exports, summaries and reports."""
