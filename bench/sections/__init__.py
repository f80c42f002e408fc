"""A module for each section of the report, or for a few that belong together."""
