"""What has to run a graph in order to decide: calibration with its guard, and weight compression."""
