"""GPU source, for both vendors, from the templates in templates/hip."""
