"""The commands that inspect, compare, fork, replay and drill runs."""
