"""Finding a data set's annotation files and image folders."""
