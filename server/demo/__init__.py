"""Simulated jobs for `up --demo`. They post through the HTTP API, as real ones do."""
