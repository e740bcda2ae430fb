"""Follows a job's steps, epochs and phases, in any framework."""
