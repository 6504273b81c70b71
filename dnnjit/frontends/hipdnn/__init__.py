"""What `dnnjit.hipdnn` offers."""
