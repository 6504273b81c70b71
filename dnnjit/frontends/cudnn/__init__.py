"""What `dnnjit.cudnn` offers."""
