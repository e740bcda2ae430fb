"""Reads traces and snapshots, replays them, and draws reports."""
