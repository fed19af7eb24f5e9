"""What several parts need that is no contract: defaults, atomic writes, and telling when memory has run out."""
