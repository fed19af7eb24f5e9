"""What moves a network's weights down a loss."""
