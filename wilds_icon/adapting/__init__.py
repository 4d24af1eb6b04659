"""The built-in loop for two folders or two tables: `adapt` and `classic`."""
