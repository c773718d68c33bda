"""Where the commands get their shapes: a file, a recorded run, or a model's config."""
