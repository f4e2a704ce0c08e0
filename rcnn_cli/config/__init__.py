"""The typed config, read from YAML and overrides with Detectron's keys."""
