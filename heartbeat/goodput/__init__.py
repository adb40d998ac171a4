"""Where the wall clock of a run went: a ledger for each attempt, kept as heartbeats pass, and sums over them."""
