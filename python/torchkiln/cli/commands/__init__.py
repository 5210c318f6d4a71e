"""One module for each subcommand, with `add_arguments` and `execute`. Its docstring is its line of help."""
