"""The two backends. Each carries out the route that the planner chose."""
