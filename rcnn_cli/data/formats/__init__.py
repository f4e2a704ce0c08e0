"""File formats. A reader returns a `Dataset`, and no other code knows how a format is laid out."""
