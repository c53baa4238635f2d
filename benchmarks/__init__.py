"""Times orchestrator side by side with other inference engines."""
