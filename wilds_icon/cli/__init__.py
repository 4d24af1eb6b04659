"""The command line: flags to a typed config, and errors to one message."""
