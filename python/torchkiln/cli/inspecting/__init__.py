"""What `kiln inspect` says of each kind of file."""
