"""What the server says about itself: Prometheus metrics and its log."""
