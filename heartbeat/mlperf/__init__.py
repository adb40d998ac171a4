"""MLPerf logs: from lines to events, from events to a run, and what a run or a set of runs achieved."""
