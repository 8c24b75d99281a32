"""Custom operators and devices, registered with torch's dispatcher."""
