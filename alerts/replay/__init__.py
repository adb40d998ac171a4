"""What the rules would have said about a past run, read from a file. Needs no database."""
