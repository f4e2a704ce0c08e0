"""File formats. A reader ends at a `Dataset`, and nothing else knows how a format is laid out."""
